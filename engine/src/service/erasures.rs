//! Starts an erasure, which the archiver then finishes.

use clicktally_dataflow::{Block, ErasedValue, Ip};

use super::api::Service;
use super::audit_error::AuditError;
use super::receipt::Unavailable;
use super::request::Work;
use crate::env;

/// A value that identifies a person.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Person {
    /// A `user_id`.
    User(String),
    /// An `ip`, which is one address or an opaque text.
    Ip(String),
}

impl Service {
    /// Starts an erasure, and returns its index in the list of erasures. Blocks until the state is rid of the values.
    pub fn erase(&self, people: &[Person], by: Option<String>) -> Result<usize, AuditError> {
        if self.raw.is_reference_plan {
            return Err(Unavailable::ReferencePlan.into());
        }
        loop {
            // An address's pseudonym must stay within every network that a block or a list has ever named.
            let (corrections, has_ips) =
                (self.state().corrections.len(), people.iter().any(|it| matches!(it, Person::Ip(_))));
            let blocks = if has_ips { self.raw_events()?.blocks()? } else { Vec::new() };
            let salt = (u128::from(env::random()?) << 64 | u128::from(env::random()?)).to_be_bytes();
            let value = |person: &Person| match person {
                Person::User(user) => (user.clone(), ErasedValue::user(user, salt)),
                Person::Ip(ip) => {
                    let (ip, schedule) = (Ip::new(ip), self.state().schedule.clone());
                    let listed = schedule
                        .extra_changes()
                        .iter()
                        .filter_map(|(_, it)| it.data_centers.network_around(ip));
                    let listed = Vec::from_iter(listed.map(|target| Block { target, from_ms: 0, to_ms: 0 }));
                    (ip.to_string(), ErasedValue::ip(ip, salt, blocks.iter().chain(&listed)))
                }
            };
            let work = Work::Erase {
                values: people.iter().map(value).collect(),
                corrections: has_ips.then_some(corrections),
            };
            match self.write_as(by.clone(), 0, work)?.wait() {
                Err(Unavailable::Overtaken) => env::sleep(std::time::Duration::from_millis(20)),
                receipt => {
                    let epoch = receipt?.published.snapshot.epoch;
                    return Ok(self.state().erasures.partition_point(|it| it.epoch < epoch));
                }
            }
        }
    }
}
