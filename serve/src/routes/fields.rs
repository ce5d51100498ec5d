//! `GET /v1/fields` says what the server has declared, so that a client can read a file's rows as the server would.
//! `GET /v1/context` adds what the caller may do and where the server stands. It is cheap enough to poll.

use clicktally_connectors::{format_instant, format_minute};
use clicktally_engine::Snapshot;
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::{Answer, Call, NoParams, Reply, Scope, event_id};

#[derive(Serialize, ToSchema)]
pub(crate) struct Fields {
    epoch: u64,
    dimensions: Vec<&'static str>,
    keep: Vec<&'static str>,
    /// The deployment's currency, and after it every other one that has occurred. An advertiser's token gets the first.
    currencies: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Context {
    #[serde(flatten)]
    fields: Fields,
    /// A text that changes with every epoch, and also if the data folder is replaced.
    revision: String,
    /// The current minute by the server's clock, with which a `last` range ends.
    now: String,
    /// The machine's time.
    time: Option<String>,
    /// The billing time zone, as an IANA name or an offset such as `+08:00`.
    tz: String,
    /// Whether nothing has been counted or corrected yet. It is false for an advertiser's token.
    is_empty: bool,
    /// The name of the caller's token.
    name: Option<String>,
    scopes: Vec<Scope>,
    /// The only advertiser whose rows the caller may read.
    advertiser_id: Option<String>,
}

pub(crate) async fn get(call: Call, _: NoParams) -> Answer<Fields> {
    Ok(Reply::json(&Fields::new(&call, &call.server.service()?.state().history.latest().snapshot)))
}

pub(crate) async fn context(call: Call, _: NoParams) -> Answer<Context> {
    let (service, caller, now) = (call.server.service()?, &call.params.caller, jiff::Timestamp::now());
    let (at, is_corrected) = {
        let state = service.state();
        (state.history.latest().snapshot.clone(), !state.corrections.is_empty())
    };
    let zone = &call.server.settings.billing.tz.1;
    let offset = || now.to_zoned_datetime(zone.clone()).strftime("%:z").to_string();
    Ok(Reply::json(&Context {
        fields: Fields::new(&call, &at),
        revision: event_id(service, at.epoch),
        now: format_minute(at.now),
        time: format_instant(now.as_millisecond()),
        tz: zone.iana_name().map_or_else(offset, str::to_owned),
        is_empty: call.params.sees_all() && at.totals.counted == 0 && !is_corrected,
        name: caller.name.clone(),
        scopes: call.server.current().access.scopes_of(caller),
        advertiser_id: caller.advertiser.clone(),
    }))
}

impl Fields {
    fn new(Call { server, params, .. }: &Call, at: &Snapshot) -> Self {
        let declarations = &server.settings.declarations;
        let default = declarations.currency.default_value();
        let others = at.currencies.iter().filter(|it| *it != default && params.sees_all()).cloned();
        Self {
            epoch: at.epoch,
            dimensions: declarations.dimensions.iter().map(|it| it.name()).collect(),
            keep: declarations.kept.clone(),
            currencies: [default.to_owned()].into_iter().chain(others).collect(),
        }
    }
}
