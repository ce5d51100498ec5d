"""A schema registry for the tests, and a producer that writes to Kafka with Confluent's own serializers.

`serve PORT` runs the registry behind TLS and basic authentication, with its schemas in a file. `produce URL BROKERS`
writes the same events to one topic for each serializer, and as plain JSON to `expected.jsonl`.
"""

import base64
import importlib
import json
import ssl
import sys
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

Event = dict[str, Any]
CREDENTIALS = "tester:p@ss"
STORE = Path("schemas.json")

PROTO = {
    "place.proto": 'syntax = "proto3"; package ads; message Place { string country = 1; }',
    "click.proto": """syntax = "proto3"; package ads;
        import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto"; import "place.proto";
        message Unused { int32 other = 1; }
        message Outer { message Click {
            enum Type { CLICK = 0; IMPRESSION = 1; }
            string event_id = 1; int64 ad_id = 2; google.protobuf.Timestamp ts = 3; Type type = 4;
            double price = 5; Place place = 6; google.protobuf.StringValue device = 7;
            repeated string tags = 8; map<string, string> labels = 9;
        } }""",
}


class Registry(BaseHTTPRequestHandler):
    """Registers and looks up schemas. A schema's id and version are both its place in the list."""

    def do_GET(self) -> None:
        self.respond(None)

    def do_POST(self) -> None:
        self.respond(json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def respond(self, posted: Event | None) -> None:
        schemas = json.loads(STORE.read_text()) if STORE.exists() else []
        path = [unquote(part) for part in urlparse(self.path).path.split("/")]
        status, answer = 404, {"error_code": 40403, "message": "Schema not found"}
        if self.headers["authorization"] != "Basic " + base64.b64encode(CREDENTIALS.encode()).decode():
            status, answer = 401, {"error_code": 401, "message": "Unauthorized"}
        elif posted is not None:
            schemas += [posted] if posted not in schemas else []
            STORE.write_text(json.dumps(schemas))
            number = schemas.index(posted) + 1
            status, answer = 200, {**posted, "id": number, "version": number, "subject": path[2]}
        elif path[-1].isdigit() and int(path[-1]) <= len(schemas):
            status, answer = 200, {**schemas[int(path[-1]) - 1], "id": int(path[-1]), "version": int(path[-1])}
            # Confluent's registry gives Protobuf as text, and others give back the base64 that was registered.
            if answer.get("schemaType") == "PROTOBUF" and answer.get("references"):
                answer["schema"] = PROTO["click.proto"]
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def serve(port: str) -> None:
    server, context = ThreadingHTTPServer(("127.0.0.1", int(port)), Registry), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem", "server.key")
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever()


def events() -> list[Event]:
    """Returns events of which some are copies. The later half have a device, which the first schema lacks."""
    return [
        {
            "event_id": str(uuid.UUID(int=number + 1)),
            "ad_id": number % 7 + 1,
            "ts": 1_780_000_000_000 + number * 1_001,
            "type": "IMPRESSION" if number % 3 == 0 else "CLICK",
            "price": f"{number % 5}.25",
            "place": {"country": ["DE", "US"][number % 2]} if number % 4 else None,
            **({"device": "tablet"} if number >= 100 else {}),
        }
        for number in [*range(200), *range(150, 200)]
    ]


def produce(url: str, brokers: str) -> None:
    from confluent_kafka import Producer
    from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
    from confluent_kafka.schema_registry.avro import AvroSerializer
    from confluent_kafka.schema_registry.json_schema import JSONSerializer
    from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
    from confluent_kafka.serialization import MessageField, SerializationContext
    from grpc_tools import protoc

    client = SchemaRegistryClient({"url": url, "basic.auth.user.info": CREDENTIALS, "ssl.ca.location": "ca.pem"})

    def record(name: str, fields: dict[str, Any]) -> Event:
        return {"type": "record", "name": name, "fields": [{"name": key, "type": it} for key, it in fields.items()]}

    version = client.register_schema("ads/place", Schema(json.dumps(record("ads.Place", {"country": "string"}))))
    references = [SchemaReference("ads.Place", "ads/place", version)]
    first = {
        "event_id": {"type": "string", "logicalType": "uuid"},
        "ad_id": "int",
        "ts": {"type": "long", "logicalType": "timestamp-millis"},
        "type": {"type": "enum", "name": "Type", "symbols": ["CLICK", "IMPRESSION"]},
        "price": ["null", {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 4}],
        "place": ["null", "ads.Place"],
    }
    second = {"device": ["null", "string"], **first, "ad_id": "long"}
    second["ts"] = {"type": "long", "logicalType": "timestamp-micros"}
    envelope = {"before": ["null", record("Row", second)], "after": ["null", "Row"], "op": "string"}
    old, new, change = (
        AvroSerializer(client, Schema(json.dumps(record("ads.Click", fields)), "AVRO", references))
        for fields in (first, second, envelope)
    )

    def typed(event: Event) -> Event:
        return {**event, "ts": datetime.fromtimestamp(event["ts"] / 1000, UTC), "price": Decimal(event["price"])}

    for name, text in PROTO.items():
        Path(name).write_text(text)
    assert protoc.main(["", "-I.", f"-I{Path(protoc.__file__).parent}/_proto", "--python_out=.", *PROTO]) == 0
    sys.path.insert(0, ".")
    click = importlib.import_module("click_pb2").Outer.Click
    protobuf = ProtobufSerializer(click, client)

    def message(event: Event) -> object:
        device = {"value": event["device"]} if "device" in event else None
        rest = {"price": float(event["price"]), "device": device, "tags": ["x"], "labels": {"a": "b"}}
        return click(**{**typed(event), **rest})

    as_json = JSONSerializer(json.dumps({"title": "Click", "type": "object"}), client)
    serializers: dict[str, Callable[[Event, object], bytes]] = {
        "avro": lambda event, at: (new if "device" in event else old)(typed(event), at),
        "protobuf": lambda event, at: protobuf(message(event), at),
        "json": as_json,
        "debezium": lambda event, at: change({"after": typed(event), "op": "c"}, at),
    }
    producer = Producer({"bootstrap.servers": brokers})
    for topic, serialize in serializers.items():
        for event in events():
            producer.produce(topic, serialize(event, SerializationContext(topic, MessageField.VALUE)))
    deleted = {"before": typed(events()[0]), "op": "d"}
    producer.produce("debezium", change(deleted, SerializationContext("debezium", MessageField.VALUE)))
    producer.produce("debezium", None)
    whole = serializers["avro"](events()[0], SerializationContext("avro", MessageField.VALUE))
    unusable = client.register_schema("unusable", Schema("not a schema", "PROTOBUF")).to_bytes(5)
    for value in (whole[:-1], b"\0\0\0\3\xe7unknown", unusable + b"\0", whole):
        producer.produce("poison", value)
    assert producer.flush(60) == 0
    Path("expected.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events()))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        produce(sys.argv[2], sys.argv[3])
