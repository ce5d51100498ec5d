//! Sends commands to Redis: to one server, or to whichever primary of a Redis Cluster has each key.
//!
//! The map of slots is read once. If a slot moves, a command fails, and the sink connects again.

use std::collections::BTreeMap;

use redis::{Client, Cmd, Commands, Connection, ConnectionAddr, FromRedisValue, Value};

use super::target::{ANSWERING, CONNECTING, SinkError, refused};

pub(super) struct Nodes {
    connections: Vec<Connection>,
    /// For the first slot of each range, the index of its connection. It is empty unless the server is a cluster.
    slots: BTreeMap<u16, usize>,
}

impl Nodes {
    pub(super) fn connect(client: &Client) -> Result<Self, SinkError> {
        let mut seed = connect(client)?;
        // A server that is not a cluster refuses the command.
        let ranges: Vec<Vec<Value>> = match redis::cmd("CLUSTER").arg("SLOTS").query(&mut seed) {
            Err(error) if error.code().is_none() => return Err(refused(error)),
            ranges => ranges.unwrap_or_default(),
        };
        let (mut primaries, mut slots) = (Vec::new(), BTreeMap::new());
        for range in ranges {
            let [first, _, Value::Array(primary), ..] = &range[..] else { continue };
            let (host, port): (Option<String>, u16) =
                parse(Value::Array(primary.iter().take(2).cloned().collect()))?;
            let mut address = client.get_connection_info().addr().clone();
            if let ConnectionAddr::Tcp(own_host, own_port)
            | ConnectionAddr::TcpTls { host: own_host, port: own_port, .. } = &mut address
            {
                // A node that gives no host means the one at which it was reached.
                (*own_host, *own_port) = (host.filter(|it| !it.is_empty()).unwrap_or(own_host.clone()), port);
            }
            let index = primaries.iter().position(|known| *known == address).unwrap_or(primaries.len());
            primaries.extend((index == primaries.len()).then_some(address));
            slots.insert(parse(first.clone())?, index);
        }
        let node = |address| {
            connect(&Client::open(client.get_connection_info().clone().set_addr(address)).map_err(refused)?)
        };
        let connections = if slots.is_empty() {
            vec![seed]
        } else {
            primaries.into_iter().map(node).collect::<Result<_, _>>()?
        };
        Ok(Self { connections, slots })
    }

    /// Runs commands, each given with its key, and returns their replies in order. All commands to one server, or in a
    /// cluster to one slot, are one transaction.
    pub(super) fn run<T: FromRedisValue>(
        &mut self,
        commands: Vec<(String, Cmd)>,
    ) -> Result<Vec<T>, SinkError> {
        let mut replies = vec![Value::Nil; commands.len()];
        let mut by_node = BTreeMap::<usize, BTreeMap<u16, Vec<usize>>>::new();
        for (index, (key, _)) in commands.iter().enumerate() {
            let slot = if self.slots.is_empty() { 0 } else { slot(key) };
            let node = self.slots.range(..=slot).next_back().map_or(0, |(_, node)| *node);
            by_node.entry(node).or_default().entry(slot).or_default().push(index);
        }
        for (node, transactions) in by_node {
            let mut pipeline = redis::pipe();
            for indexes in transactions.values() {
                pipeline.cmd("MULTI").ignore();
                indexes
                    .iter()
                    .for_each(|&index| _ = pipeline.add_command(commands[index].1.clone()).ignore());
                pipeline.cmd("EXEC");
            }
            let results: Vec<Vec<Value>> = pipeline.query(&mut self.connections[node]).map_err(|error| {
                // The error lists every command of the batch, and the first says it all.
                match error.clone().into_server_errors().as_deref() {
                    Some([(_, first), ..]) => refused(first.clone()),
                    _ => refused(error),
                }
            })?;
            for (&index, reply) in transactions.values().flatten().zip(results.into_iter().flatten()) {
                replies[index] = reply;
            }
        }
        replies.into_iter().map(parse).collect()
    }

    /// Gives each connection this name, and closes every other connection that has it.
    pub(super) fn replace_clients(&mut self, name: &str) -> Result<(), SinkError> {
        for connection in &mut self.connections {
            let mut client =
                |words: &[&str]| redis::cmd("CLIENT").arg(words).query::<Value>(connection).map_err(refused);
            client(&["SETNAME", name])?;
            let (clients, field) = (parse::<String>(client(&["LIST"])?)?, format!("name={name}"));
            for line in clients.lines().filter(|line| line.split(' ').any(|it| it == field)) {
                // This form of KILL spares the connection that sends it.
                client(&[
                    "KILL",
                    "ID",
                    line.split(' ').find_map(|it| it.strip_prefix("id=")).unwrap_or_default(),
                ])?;
            }
        }
        Ok(())
    }

    /// Returns the keys that match a pattern, on all nodes.
    pub(super) fn scan(&mut self, pattern: &str) -> Result<Vec<String>, SinkError> {
        let mut keys = Vec::new();
        for connection in &mut self.connections {
            let options = redis::ScanOptions::default().with_pattern(pattern).with_count(1000);
            keys.extend(
                connection
                    .scan_options(options)
                    .map_err(refused)?
                    .collect::<Result<Vec<String>, _>>()
                    .map_err(refused)?,
            );
        }
        Ok(keys)
    }
}

fn connect(client: &Client) -> Result<Connection, SinkError> {
    let connection = client.get_connection_with_timeout(CONNECTING).map_err(refused)?;
    connection
        .set_read_timeout(Some(ANSWERING))
        .and(connection.set_write_timeout(Some(ANSWERING)))
        .map_err(refused)?;
    Ok(connection)
}

fn parse<T: FromRedisValue>(value: Value) -> Result<T, SinkError> {
    T::from_redis_value(value).map_err(refused)
}

/// Returns the slot of a key that has no hash tag: its CRC-16/XMODEM, modulo 16,384.
fn slot(key: &str) -> u16 {
    let shift = |crc: u16, _| (crc << 1) ^ if crc & 0x8000 == 0 { 0 } else { 0x1021 };
    key.bytes().fold(0, |crc, byte| (0..8).fold(crc ^ u16::from(byte) << 8, shift)) % 16_384
}
