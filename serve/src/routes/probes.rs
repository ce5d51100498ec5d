//! `GET /healthz` and `/readyz`, for load balancers and process supervisors.

use clicktally_engine::service::Unavailable;
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::{Answer, Call, NoParams, Reply};

#[derive(Serialize, ToSchema)]
pub(crate) struct Probe {
    status: &'static str,
}

pub(crate) async fn health(_: Call, _: NoParams) -> Answer<Probe> {
    Ok(Reply::json(&Probe { status: "ok" }))
}

pub(crate) async fn ready(call: Call, _: NoParams) -> Answer<Probe> {
    let service = call.server.service()?;
    // When the store is down it is down for all, and a load balancer must still send reads to some server.
    match service.check_writable() {
        Err(Unavailable::SharedLog(_)) => {}
        outcome => outcome?,
    }
    Ok(Reply::json(&Probe { status: "ready" }))
}
