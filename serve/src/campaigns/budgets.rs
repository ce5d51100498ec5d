//! `/v1/budgets`: set, take away, and poll.

use std::sync::Arc;

use clicktally_connectors::parse_money;
use clicktally_dataflow::{Filter, Money};
use clicktally_engine::CampaignBudget;
use clicktally_engine::service::Pace;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use warp::reply::Response;

use crate::app::{App, in_turn};
use crate::error::{ApiError, Code};
use crate::params::Params;
use crate::render::{self, json_response};

const MAX_ID_BYTES: usize = 1024;

/// Amounts are raw, so that a number is read by its digits.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Given<'a> {
    advertiser_id: Option<String>,
    #[serde(borrow)]
    daily: Option<&'a RawValue>,
    #[serde(borrow)]
    total: Option<&'a RawValue>,
}

pub(crate) async fn put(app: &App, campaign_id: &str, body: &[u8]) -> Result<Response, ApiError> {
    let bad = |why: &dyn std::fmt::Display| {
        Code::BadBody.because(format!(r#"{why}; give a budget such as {{"daily": "100", "total": "2500"}}"#))
    };
    let Given { advertiser_id, daily, total } = serde_json::from_slice(body).map_err(|error| bad(&error))?;
    let amount = |name, given: Option<&RawValue>| {
        given
            .map(|it| parse_money(it.get().trim_matches('"')).map_err(|why| bad(&format!("{name} {why}"))))
            .transpose()
    };
    let limits =
        CampaignBudget { daily: amount("daily", daily)?, total: amount("total", total)?, advertiser_id };
    if limits.daily.or(limits.total).is_none() {
        return Err(bad(&"it has no limit"));
    } else if limits
        .advertiser_id
        .iter()
        .map(String::as_str)
        .chain([campaign_id])
        .any(|id| id.len() > MAX_ID_BYTES || id.contains('\0') || id.trim() != id || id.is_empty())
    {
        return Err(Code::BadParameter.because("no event could have that campaign's or advertiser's id"));
    }
    set(app, campaign_id, Some(limits)).await
}

pub(crate) async fn delete(app: &App, campaign_id: &str) -> Result<Response, ApiError> {
    if !app.service()?.state().budgets.contains_key(campaign_id) {
        return Err(Code::NotFound.because(format!("the campaign {campaign_id:?} has no budget")));
    }
    set(app, campaign_id, None).await
}

async fn set(app: &App, campaign_id: &str, limits: Option<CampaignBudget>) -> Result<Response, ApiError> {
    let receipt = app.service()?.set_budget(campaign_id.to_owned(), limits)?.receipt().await?;
    Ok(json_response(&json!({"epoch": receipt.published.snapshot.epoch, "campaign_id": campaign_id})))
}

pub(crate) async fn get(app: &Arc<App>, params: Params) -> Result<Response, ApiError> {
    let (filter, shared) = (params.question(&params.words())?.filter, Arc::clone(app));
    // Not among the large reads, which an ad server should not wait behind.
    let (epoch, today, paces) =
        in_turn(&app.followers, move || Ok(shared.service()?.paces(&shared.settings.billing.tz.1)?)).await?;
    let mut answer = render::heading(epoch, &today);
    (answer["tz"], answer["currency"]) =
        (json!(app.settings.billing.tz.0), json!(app.settings.billing.currency));
    answer["rows"] = paces.iter().filter(|pace| passes(&filter, pace)).map(spell).collect();
    Ok(json_response(&answer))
}

/// A budget without an advertiser is no advertiser's own.
pub(super) fn passes(filter: &Filter, pace: &Pace) -> bool {
    filter.passes(
        ["", &pace.campaign_id, pace.limits.advertiser_id.as_deref().unwrap_or("")].map(str::as_bytes),
    )
}

fn spell(pace: &Pace) -> Value {
    let part = |limit: Option<Money>, spend: Money| {
        let remaining =
            limit.map(|limit| Money::from_nanos((limit.nanos() - spend.nanos()).max(0)).to_string());
        json!({"budget": limit.map(|it| it.to_string()), "spend": spend.to_string(), "remaining": remaining})
    };
    json!({
        "campaign_id": pace.campaign_id, "advertiser_id": pace.limits.advertiser_id,
        "daily": part(pace.limits.daily, pace.today), "total": part(pace.limits.total, pace.total),
        "exhausted": pace.is_exhausted(), "projected": pace.projected.to_string(), "pacing": pace.pacing(),
    })
}
