//! `GET /healthz` and `/readyz`, for load balancers and process supervisors.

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
    call.server.service()?.check_writable()?;
    Ok(Reply::json(&Probe { status: "ready" }))
}
