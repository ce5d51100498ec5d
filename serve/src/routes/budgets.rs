//! `/v1/budgets`: sets and deletes campaign budgets, and reports the spend against them.

use std::sync::Arc;

use clicktally_app::{BillingSettings, Pace};
use clicktally_connectors::{parse_currency, parse_money};
use clicktally_dataflow::Money;
use clicktally_engine::CampaignBudget;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::http::{Answer, Call, Code, Heading, NoParams, Reply, ServerState, in_turn};

const MAX_ID_BYTES: usize = 1024;

/// A campaign's budget, which needs `daily`, `total` or both. An amount is a decimal, as a string or a JSON number.
/// Either is read exactly from its digits, never as a float.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewBudget {
    advertiser_id: Option<String>,
    /// The currency of the limits. Without it, they apply to the currency in which the campaign has spent the most.
    currency: Option<String>,
    #[schema(value_type = Option<String>)]
    daily: Option<Box<RawValue>>,
    #[schema(value_type = Option<String>)]
    total: Option<Box<RawValue>>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct BudgetChanged {
    epoch: u64,
    campaign_id: String,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Budgets {
    #[serde(flatten)]
    heading: Heading,
    tz: String,
    currency: String,
    rows: Vec<BudgetRow>,
}

#[derive(Serialize, ToSchema)]
struct BudgetRow {
    campaign_id: String,
    advertiser_id: Option<String>,
    /// The currency of the limits and of the spend.
    currency: String,
    /// The name of the token that set the budget.
    by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
    daily: BudgetPart,
    total: BudgetPart,
    exhausted: bool,
    projected: String,
    pacing: f64,
}

#[derive(Serialize, ToSchema)]
struct BudgetPart {
    budget: Option<String>,
    spend: String,
    remaining: Option<String>,
}

pub(crate) async fn put(mut call: Call, _: NoParams) -> Answer<BudgetChanged> {
    let (body, campaign_id) = (call.take_body(), call.name.as_str());
    let bad = |why: &dyn std::fmt::Display| {
        Code::BadBody.because(format!(r#"{why}; give a budget such as {{"daily": "100", "total": "2500"}}"#))
    };
    let NewBudget { advertiser_id, currency, daily, total } =
        serde_json::from_slice(&body.bytes).map_err(|error| bad(&error))?;
    let code = |text: String| {
        parse_currency(text.trim()).map(str::to_owned).ok_or_else(|| bad(&"the currency is no ISO 4217 code"))
    };
    let currency = currency.map(code).transpose()?;
    let amount = |name, given: Option<Box<RawValue>>| {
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
    set(&call.server, campaign_id, Some(limits), currency, call.params.by()).await
}

pub(crate) async fn delete(Call { server, name, params, .. }: Call, _: NoParams) -> Answer<BudgetChanged> {
    let (server, campaign_id) = (&server, &name);
    if !server.service()?.state().budgets.contains_key(campaign_id) {
        return Err(Code::NotFound.because(format!("the campaign {campaign_id:?} has no budget")));
    }
    set(server, campaign_id, None, None, params.by()).await
}

async fn set(
    server: &ServerState,
    campaign_id: &str,
    limits: Option<CampaignBudget>,
    currency: Option<String>,
    by: Option<String>,
) -> Answer<BudgetChanged> {
    let receipt =
        server.service()?.set_budget(campaign_id.to_owned(), limits, currency, by)?.receipt().await?;
    Ok(Reply::json(&BudgetChanged {
        epoch: receipt.published.snapshot.epoch,
        campaign_id: campaign_id.to_owned(),
    }))
}

pub(crate) async fn get(Call { server, params, .. }: Call, _: NoParams) -> Answer<Budgets> {
    let (filter, app) = (params.question(&params.words())?.filter, Arc::clone(server.app()?));
    // Ad servers poll this route, so it must not queue behind the large reads.
    let (epoch, today, paces) = in_turn(&server.stream_turns, move || Ok(app.paces()?)).await?;
    let BillingSettings { tz: (tz, _), currency } = server.settings.billing.clone();
    let state = server.service()?.state();
    let author = |pace: &Pace| {
        state.authors.get(state.budget_epochs.get(&pace.campaign_id)?).filter(|_| params.sees_all()).cloned()
    };
    let rows = paces
        .into_iter()
        .filter(|pace| pace.passes(&filter))
        .map(|pace| BudgetRow { by: author(&pace), ..pace.into() })
        .collect();
    Ok(Reply::json(&Budgets { heading: Heading::new(epoch, &today), tz, currency, rows }))
}

impl From<Pace> for BudgetRow {
    fn from(pace: Pace) -> Self {
        let part = |limit: Option<Money>, spend: Money| BudgetPart {
            budget: limit.map(|it| it.to_string()),
            spend: spend.to_string(),
            remaining: limit.map(|it| Money::from_nanos((it.nanos() - spend.nanos()).max(0)).to_string()),
        };
        Self {
            daily: part(pace.limits.daily, pace.today),
            total: part(pace.limits.total, pace.total),
            exhausted: pace.is_exhausted(),
            projected: pace.projected.to_string(),
            pacing: pace.pacing(),
            campaign_id: pace.campaign_id,
            by: None,
            warning: (!pace.other_currencies.is_empty()).then(|| {
                format!(
                    "the campaign has also spent in {}, which does not count against the budget",
                    pace.other_currencies.join(" and ")
                )
            }),
            currency: pace.currency,
            advertiser_id: pace.limits.advertiser_id,
        }
    }
}
