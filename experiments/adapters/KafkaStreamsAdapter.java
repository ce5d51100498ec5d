import com.fasterxml.jackson.annotation.JsonIgnoreProperties;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedOutputStream;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.time.Instant;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.TreeMap;
import java.util.UUID;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.AppInfoParser;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.processor.api.ContextualFixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/**
 * Kafka Streams with exactly-once processing. The arguments are a mode and the brokers.
 *
 * <p>{@code window} keeps the first copy of each id, and counts in windows of a minute with four minutes of grace.
 * {@code exact} keeps each id's winner in a table, and groups that table. Both are adapters, on topics of one
 * partition, so that a marker cannot overtake its epoch. {@code speed} counts an existing topic like {@code window},
 * with a day of grace, and prints CSV.
 */
public final class KafkaStreamsAdapter {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final PrintStream OUT = new PrintStream(
            new BufferedOutputStream(new FileOutputStream(FileDescriptor.out)), false, StandardCharsets.UTF_8);
    private static final Serde<String> TEXT = Serdes.String();
    private static final Serde<Long> NUMBER = Serdes.Long();
    private static final Serde<Click> CLICK =
            Serdes.serdeFrom((topic, it) -> it == null ? null : json(it).getBytes(StandardCharsets.UTF_8),
                    (topic, bytes) -> bytes == null ? null : parse(bytes));
    /** An epoch ends with a click on an ad of this name and its number, whose row ends the answer. */
    private static final String MARKER = "~barrier ";
    private static final Comparator<Click> LEAST = Comparator.comparingLong(Click::ts).thenComparing(Click::ad_id)
            .thenComparing(Click::country).thenComparingLong(Click::price_micros);

    @JsonIgnoreProperties(ignoreUnknown = true)
    record Click(String op, long epoch, String click_id, long ts, String ad_id, String country, long price_micros) {}

    /** Passes on the first copy of each id, and remembers ids for ever. */
    private static final class FirstCopy extends ContextualFixedKeyProcessor<String, Click, Click> {
        @Override
        public void process(FixedKeyRecord<String, Click> click) {
            KeyValueStore<String, Long> ids = context().getStateStore("ids");
            if (ids.putIfAbsent(click.key(), click.timestamp()) == null) {
                context().forward(click);
            }
        }
    }

    private final String mode;
    private final String brokers;

    private KafkaStreamsAdapter(String mode, String brokers) {
        this.mode = mode;
        this.brokers = brokers;
    }

    public static void main(String[] args) throws Exception {
        System.setOut(System.err);
        var program = new KafkaStreamsAdapter(args[0], args[1]);
        if (args[0].equals("speed")) {
            program.count(args[2], Integer.parseInt(args[3]), Long.parseLong(args[4]), args[5]);
        } else {
            program.adapt(new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8)));
        }
        OUT.flush();
        Runtime.getRuntime().halt(0);
    }

    /** Starts the topology from topic {@code input} to the topic {@code name-output}. */
    private void start(String name, String input, boolean isCost, int threads, String folder) {
        var builder = new StreamsBuilder();
        var clicks = builder.stream(input,
                Consumed.with(TEXT, CLICK).withTimestampExtractor((it, time) -> ((Click) it.value()).ts()));
        KStream<String, Long> totals;
        if (mode.equals("exact")) {
            totals = clicks.groupByKey(Grouped.with(TEXT, CLICK)).reduce(KafkaStreamsAdapter::winner)
                    .filter((id, click) -> !click.op().equals("void"))
                    .groupBy((id, click) -> row(click, isCost), Grouped.with(TEXT, NUMBER))
                    .reduce(Long::sum, (total, old) -> total - old).toStream();
        } else {
            var grace = mode.equals("window") ? Duration.ofMinutes(4) : Duration.ofDays(1);
            builder.addStateStore(Stores.keyValueStoreBuilder(Stores.persistentKeyValueStore("ids"), TEXT, NUMBER));
            totals = clicks.processValues(FirstCopy::new, "ids").map((id, click) -> row(click, isCost))
                    .groupByKey(Grouped.with(TEXT, NUMBER))
                    .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofMinutes(1), grace))
                    .reduce(Long::sum).toStream((window, total) -> window.key());
        }
        totals.to(name + "-output", Produced.with(TEXT, NUMBER));
        var settings = new Properties();
        settings.putAll(Map.of("bootstrap.servers", brokers, "application.id", name, "state.dir", folder,
                "processing.guarantee", "exactly_once_v2", "num.stream.threads", threads, "group.instance.id", "one"));
        if (mode.equals("speed")) {
            settings.putAll(Map.of("commit.interval.ms", 5000, "transaction.timeout.ms", 300_000,
                    "statestore.cache.max.bytes", 256 << 20, "batch.size", 200_000));
        }
        var streams = new KafkaStreams(builder.build(), settings);
        streams.setUncaughtExceptionHandler(error -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        streams.start();
    }

    private static Click winner(Click old, Click next) {
        boolean areCopies = old.op().equals("click") && next.op().equals("click");
        return (areCopies ? LEAST.compare(next, old) < 0 : !next.op().equals("click")) ? next : old;
    }

    private static KeyValue<String, Long> row(Click click, boolean isCost) {
        long minute = click.ts() - click.ts() % 60_000;
        return isCost ? KeyValue.pair(json(List.of(click.ad_id(), minute)), click.price_micros())
                : KeyValue.pair(json(List.of(click.ad_id(), click.country(), minute)), 1L);
    }

    private void adapt(BufferedReader input) throws Exception {
        var lacks = Stream.of("top", "validity", "atomicity", "corrections").limit(mode.equals("exact") ? 3 : 4);
        send(Map.of("op", "hello", "name", "Kafka Streams, " + mode, "version", AppInfoParser.getVersion(),
                "settings", "exactly_once_v2; one partition; RocksDB; commits every 100 ms", "lacks", lacks.toList()));
        JsonNode start = JSON.readTree(input.readLine());
        String folder = start.get("dir").asText();
        String name = UUID.nameUUIDFromBytes(folder.getBytes(StandardCharsets.UTF_8)).toString();
        create(name + "-input", name + "-output", name + "-progress");
        var producer = new KafkaProducer<>(Map.of("bootstrap.servers", brokers, "transactional.id", name),
                TEXT.serializer(), CLICK.serializer());
        producer.initTransactions();
        Click marker = lastMarker(name + "-progress");
        start(name, name + "-input", start.get("view").asText().equals("cost"), start.get("workers").asInt(), folder);
        var output = consumer(name + "-output", NUMBER);
        send(Map.of("op", "ready", "epoch", marker.epoch()));
        long latest = marker.ts();
        producer.beginTransaction();
        for (String line; (line = input.readLine()) != null; ) {
            Click click = JSON.readValue(line, Click.class);
            latest = Math.max(latest, click.ts());
            if (!click.op().equals("barrier")) {
                producer.send(new ProducerRecord<>(name + "-input", click.click_id(), click));
                continue;
            }
            // The marker has the latest time so far, so it is never late and closes no window.
            String ad = MARKER + click.epoch();
            marker = new Click("click", click.epoch(), ad, latest, ad, "", 1);
            producer.send(new ProducerRecord<>(name + "-input", ad, marker));
            producer.send(new ProducerRecord<>(name + "-progress", ad, marker));
            producer.commitTransaction();
            relay(output, ad);
            send(Map.of("op", "done", "epoch", click.epoch()));
            producer.beginTransaction();
        }
    }

    /** Passes on the output's rows until it has that of the ad {@code marker}. */
    private static void relay(KafkaConsumer<String, Long> output, String marker) {
        for (boolean isDone = false; !isDone; ) {
            for (var row : output.poll(Duration.ofSeconds(1))) {
                isDone |= row.key().startsWith("[" + json(marker));
                if (!row.key().startsWith("[\"" + MARKER)) {
                    OUT.println("{\"op\":\"set\",\"key\":" + row.key() + ",\"value\":" + row.value() + "}");
                }
            }
        }
    }

    private Click lastMarker(String topic) {
        var last = new Click("click", 0, "", 0, "", "", 0);
        try (var progress = consumer(topic, CLICK)) {
            for (var end : progress.endOffsets(progress.assignment()).entrySet()) {
                while (progress.position(end.getKey()) < end.getValue()) {
                    for (var marker : progress.poll(Duration.ofMillis(100))) {
                        last = marker.value();
                    }
                }
            }
        }
        return last;
    }

    /** Counts a topic until the output adds up to {@code clicks}, and reports the time that this took on stderr. */
    private void count(String topic, int threads, long clicks, String folder) throws Exception {
        create("speed-output");
        var output = consumer("speed-output", NUMBER);
        var rows = new HashMap<String, Long>();
        long began = System.nanoTime();
        start("speed", topic, false, threads, folder);
        for (long total = 0; total < clicks; ) {
            for (var row : output.poll(Duration.ofSeconds(1))) {
                Long old = rows.put(row.key(), row.value());
                total += row.value() - (old == null ? 0 : old);
            }
        }
        System.err.println("seconds " + (System.nanoTime() - began) / 1e9);
        var lines = new TreeMap<String, Long>();
        for (var row : rows.entrySet()) {
            JsonNode key = JSON.readTree(row.getKey());
            var minute = Instant.ofEpochMilli(key.get(2).asLong());
            lines.put(key.get(0).asText() + "," + key.get(1).asText() + "," + minute, row.getValue());
        }
        OUT.println("ad_id,country,time,clicks");
        lines.forEach((key, count) -> OUT.println(key + "," + count));
    }

    private void create(String... topics) throws Exception {
        try (var admin = Admin.create(Map.of("bootstrap.servers", brokers))) {
            if (!admin.listTopics().names().get().contains(topics[0])) {
                admin.createTopics(Stream.of(topics).map(it -> new NewTopic(it, 1, (short) 1)).toList()).all().get();
            }
        }
    }

    private <V> KafkaConsumer<String, V> consumer(String topic, Serde<V> values) {
        var consumer = new KafkaConsumer<>(
                Map.of("bootstrap.servers", brokers, "isolation.level", "read_committed", "auto.offset.reset", "earliest"),
                TEXT.deserializer(), values.deserializer());
        consumer.assign(List.of(new TopicPartition(topic, 0)));
        return consumer;
    }

    private static void send(Map<String, Object> message) {
        OUT.println(json(message));
        OUT.flush();
    }

    private static String json(Object value) {
        try {
            return JSON.writeValueAsString(value);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private static Click parse(byte[] bytes) {
        try {
            return JSON.readValue(bytes, Click.class);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
