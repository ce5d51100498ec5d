//! `/v1/erasures`: erases a person's `user_id` or `ip`, and says how far that has come.

use std::collections::BTreeSet;
use std::sync::Arc;

use clicktally_connectors::format_instant;
use clicktally_dataflow::Ip;
use clicktally_engine::service::{Person, ServiceState};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, ApiError, Call, Code, NoParams, Reply, in_turn};

/// The most values in one erasure.
const MAX_VALUES: usize = 10_000;
const MAX_VALUE_BYTES: usize = 1024;

/// A person to erase. The body may also be a list of these, which is much quicker than one request for each.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewErasure {
    #[schema(value_type = Option<String>)]
    user_id: Option<Box<RawValue>>,
    ip: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ErasureAnswer {
    id: String,
    /// `running`, then `done`, or `incomplete` if a value is part of events' ids or dimensions, where it stays.
    state: &'static str,
    epoch: u64,
    arrived: Option<String>,
    /// The name of the token that asked for the erasure.
    by: Option<String>,
    /// Why the erasure is incomplete, and what to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct ListRequest {
    /// Lists only the erasures that started after this epoch. Pass a page's last epoch to get the next page.
    after: Option<u64>,
    /// How many erasures to list. The default is 1,000.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ErasureList {
    epoch: u64,
    erasures: Vec<ErasureAnswer>,
    more: bool,
}

pub(crate) async fn post(mut call: Call, _: NoParams) -> Answer<ErasureAnswer> {
    let (people, service, by) =
        (parse(&call.take_body().bytes)?, Arc::clone(call.server.service()?), call.params.by());
    in_turn(&call.server.correctors, move || {
        let index = service.erase(&people, by)?;
        Ok(Reply::json(&ErasureAnswer::new(&service.state(), index)))
    })
    .await
}

pub(crate) async fn get(Call { server, name, .. }: Call, _: NoParams) -> Answer<ErasureAnswer> {
    let state = server.service()?.state();
    let number = name.strip_prefix("erasure-").and_then(|number| number.parse().ok());
    let number = number.filter(|number| (1..=state.erasures.len()).contains(number));
    let number: usize =
        number.ok_or_else(|| Code::NotFound.because(format!("there is no erasure {name:?}")))?;
    Ok(Reply::json(&ErasureAnswer::new(&state, number - 1)))
}

pub(crate) async fn list(call: Call, ListRequest { after, limit }: ListRequest) -> Answer<ErasureList> {
    let (state, limit) = (call.server.service()?.state(), limit.unwrap_or(1000));
    let later = state.erasures.partition_point(|it| it.epoch <= after.unwrap_or(0))..state.erasures.len();
    let erasures = later.clone().take(limit).map(|index| ErasureAnswer::new(&state, index)).collect();
    Ok(Reply::json(&ErasureList {
        epoch: state.history.latest().snapshot.epoch,
        erasures,
        more: later.len() > limit,
    }))
}

/// Returns the distinct values that a body names. An error never repeats a value, since errors may be logged.
fn parse(body: &[u8]) -> Result<Vec<Person>, ApiError> {
    let bad = |why: &str| {
        Code::BadBody
            .because(format!(r#"{why}; give {{"user_id": "…"}} or {{"ip": "…"}}, or a list of those"#))
    };
    let all = if body.trim_ascii_start().starts_with(b"[") {
        serde_json::from_slice(body)
    } else {
        serde_json::from_slice(body).map(|one| vec![one])
    };
    let mut people = BTreeSet::new();
    for NewErasure { user_id, ip } in all.map_err(|_| bad("the body has another form"))? {
        // A number is taken by its digits, as it is in an event.
        let user_id = user_id.map(|it| {
            serde_json::from_str(it.get()).or_else(|_| it.get().parse::<f64>().map(|_| it.get().to_owned()))
        });
        let user_id: Option<String> =
            user_id.transpose().map_err(|_| bad("a user_id is a text or a number"))?;
        let [user_id, ip] = [user_id, ip].map(|value| value.map(|it| it.trim().to_owned()));
        let mut values = user_id.iter().chain(&ip).peekable();
        if values.peek().is_none()
            || values.any(|it| it.is_empty() || it.len() > MAX_VALUE_BYTES || it.contains('\0'))
        {
            return Err(bad("no event could have that value"));
        }
        let ip = ip.map(|text| match Ip::new(&text) {
            Ip::Masked(_) => Err(bad("that ip is a subnet, which many people share")),
            Ip::Opaque(text)
                if text.contains('.')
                    && text.starts_with(|c: char| c.is_ascii_digit())
                    && text.contains([':', '/', ',']) =>
            {
                Err(bad("give the ip as one address, without a port or a prefix length"))
            }
            ip => Ok(Person::Ip(ip.to_string())),
        });
        people.extend(user_id.map(Person::User).into_iter().chain(ip.transpose()?));
    }
    if !(1..=MAX_VALUES).contains(&people.len()) {
        return Err(bad(&format!("an erasure takes from 1 to {MAX_VALUES} values")));
    }
    Ok(people.into_iter().collect())
}

impl ErasureAnswer {
    fn new(state: &ServiceState, index: usize) -> Self {
        let erasure = &state.erasures[index];
        let problem = erasure.remaining.filter(|rows| *rows > 0).map(|rows| {
            format!(
                "the value is gone from user_id and ip, but is part of the id or a dimension of {rows} archived rows, which cannot change; \
                 --retention raw deletes them in time, and --id-from content makes ids that hold no value"
            )
        });
        Self {
            id: format!("erasure-{}", index + 1),
            state: erasure.remaining.map_or("running", |rows| if rows == 0 { "done" } else { "incomplete" }),
            epoch: erasure.epoch,
            arrived: format_instant(erasure.arrival_ms),
            by: state.authors.get(&erasure.epoch).cloned(),
            problem,
        }
    }
}
