//! The flags that make a server one process of a cluster.

use std::net::ToSocketAddrs;
use std::time::Duration;

use clicktally_connectors::parse_duration;
use clicktally_engine::Peers;

use crate::config::Config;
use crate::outcome::Error;

/// The environment variable for the cluster secret. It is not a flag, because anybody on the machine can read flags.
const SECRET: &str = "CLICKTALLY_CLUSTER_SECRET";
const LEAST_SECRET_BYTES: usize = 16;
const MAX_PROCESSES: usize = 64;

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub(crate) struct PeerArgs {
    /// The internal host and port of every process, in the same order on each. Unless all are on loopback, every
    /// process needs the same CLICKTALLY_CLUSTER_SECRET
    #[arg(long, value_name = "A,B,..", value_delimiter = ',', env = "CLICKTALLY_PEERS")]
    peers: Vec<String>,
    /// This process's position in --peers, from 0. Process 0 is the leader and holds the log
    #[arg(long, value_name = "I", env = "CLICKTALLY_PROCESS")]
    process: Option<usize>,
    /// How long to wait for the other processes at startup [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, env = "CLICKTALLY_PEER_TIMEOUT")]
    peer_timeout: Option<Duration>,
}

impl PeerArgs {
    /// Returns the cluster settings, or `None` for a standalone server. The caller must still fill in `alike`, the
    /// settings on which all processes must agree.
    pub(crate) fn parse(&self, config: &Config) -> Result<Option<Peers>, Error> {
        let fail = |message: String| Err(Error::Usage(message));
        let addresses = if self.peers.is_empty() { &config.peers } else { &self.peers };
        let process = match self.process.or(config.process) {
            None | Some(0) if addresses.len() <= 1 => return Ok(None),
            Some(process) if process < addresses.len() => process,
            _ if addresses.is_empty() => return fail("--process needs --peers".into()),
            _ => {
                return fail(format!(
                    "say which of --peers this is, with --process from 0 to {}",
                    addresses.len() - 1
                ));
            }
        };
        if addresses.len() > MAX_PROCESSES {
            return fail(format!("--peers: give at most {MAX_PROCESSES}"));
        }
        let mut is_local = true;
        for (index, address) in addresses.iter().enumerate() {
            let port = address.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
            if port.is_none_or(|port| port == 0) || addresses[..index].contains(address) {
                return fail(format!(
                    "--peers: {address:?} is not a host and port of its own, such as 10.0.0.1:7000"
                ));
            }
            is_local &= address.to_socket_addrs().is_ok_and(|mut all| all.all(|it| it.ip().is_loopback()));
        }
        let secret = std::env::var(SECRET).ok().or(config.cluster_secret.clone());
        if secret.as_ref().map_or(!is_local, |secret| secret.len() < LEAST_SECRET_BYTES) {
            return fail(format!(
                "set {SECRET}, or cluster_secret in the config file, to the same {LEAST_SECRET_BYTES} or more characters on every process"
            ));
        }
        let patience =
            self.peer_timeout.or(config.peer_timeout.map(|span| span.0)).or(Some(Duration::from_secs(120)));
        Ok(Some(Peers {
            addresses: addresses.clone(),
            process,
            secret: secret.unwrap_or_default(),
            alike: Vec::new(),
            patience,
        }))
    }
}
