//! `GET /v1/fields`: says what the server has declared, so that a client can read a file's rows as the server would.

use serde::Serialize;
use utoipa::ToSchema;

use crate::http::{Answer, Call, NoParams, Reply};

#[derive(Serialize, ToSchema)]
pub(crate) struct Fields {
    epoch: u64,
    dimensions: Vec<&'static str>,
    keep: Vec<&'static str>,
    /// The deployment's currency, and after it every other one that has occurred. An advertiser's token gets the first.
    currencies: Vec<String>,
}

pub(crate) async fn get(Call { server, params, .. }: Call, _: NoParams) -> Answer<Fields> {
    let (declarations, at) =
        (&server.settings.declarations, server.service()?.state().history.latest().snapshot.clone());
    let default = declarations.currency.default_value();
    let others = at.currencies.iter().filter(|it| *it != default && params.sees_all()).cloned();
    Ok(Reply::json(&Fields {
        epoch: at.epoch,
        dimensions: declarations.dimensions.iter().map(|it| it.name()).collect(),
        keep: declarations.kept.clone(),
        currencies: [default.to_owned()].into_iter().chain(others).collect(),
    }))
}
