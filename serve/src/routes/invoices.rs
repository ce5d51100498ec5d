//! `/v1/invoices`: issues an advertiser's invoice, lists the invoices, and returns one.

use clicktally_connectors::{Cell, Column, Format, format_instant, format_minute, parse_currency};
use clicktally_dataflow::{Metric, Window};
use clicktally_engine::service::{InvoiceRequest, Invoiced, ServiceState, invoice_id};
use clicktally_engine::{Invoice, InvoiceBody, Line};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use crate::http::{
    Answer, ApiError, Call, Code, Order, Output, Params, Reply, ResultRow, render, sheet_format,
};

const METRICS: [Metric; 4] = [Metric::Clicks, Metric::InvalidClicks, Metric::BillableClicks, Metric::Cost];

#[derive(Deserialize, IntoParams)]
pub(crate) struct IssueRequest {
    /// The advertiser to bill. Required.
    advertiser_id: Option<String>,
    /// The currency to bill in. It is needed only if the advertiser has several.
    currency: Option<String>,
    /// Returns what the invoice would be, without issuing it. The range need not have settled.
    dry_run: Option<bool>,
    /// The format of the response. The default is `json`.
    #[param(inline)]
    format: Option<Output>,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct ListRequest {
    /// Lists only the invoices after the one with this id. Pass a page's last id to get the next page.
    after: Option<String>,
    /// `desc` lists the newest first, and `after` then goes on to older ones. The default is `asc`.
    #[param(inline)]
    order: Option<Order>,
    /// How many invoices to list. The default is 1,000.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<usize>,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct GetRequest {
    /// The format of the response. The default is `json`.
    #[param(inline)]
    format: Option<Output>,
    /// In CSV, omits the leading `'` that stops a spreadsheet from running text as a formula.
    raw_csv: Option<bool>,
}

/// An invoice without its lines. In a dry run, `id` and `issued` are null.
#[derive(Serialize, ToSchema)]
struct InvoiceHeading {
    id: Option<String>,
    advertiser_id: String,
    from: String,
    to: String,
    tz: String,
    currency: String,
    /// The epoch from whose counts the invoice was taken.
    epoch: u64,
    issued: Option<String>,
    /// The name of the token that issued the invoice.
    by: Option<String>,
    total: InvoiceTotal,
}

/// The sum of the lines and of what is carried.
#[derive(Serialize, ToSchema)]
struct InvoiceTotal {
    billable_clicks: i64,
    cost: String,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct InvoiceAnswer {
    #[serde(flatten)]
    heading: InvoiceHeading,
    /// What the range held, by campaign and ad.
    #[schema(value_type = Vec<ResultRow>)]
    lines: Vec<Box<RawValue>>,
    /// What has moved in earlier invoices since they were last billed, by `invoice`, `cause`, campaign and ad.
    #[schema(value_type = Vec<ResultRow>)]
    carried: Vec<Box<RawValue>>,
    /// Doubts about an invoice that this request has issued or previewed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct InvoiceList {
    epoch: u64,
    invoices: Vec<InvoiceHeading>,
    more: bool,
}

pub(crate) async fn issue(Call { server, params, .. }: Call, request: IssueRequest) -> Answer<InvoiceAnswer> {
    let (mut words, billing) = (params.words(), &server.settings.billing);
    let tz = words.tz.get_or_insert_with(|| billing.tz.0.clone()).clone();
    let advertiser_id = request.advertiser_id.unwrap_or_default().trim().to_owned();
    let minutes = match words.parse()?.window {
        Window::Fixed(minutes) if words.from.is_some() && words.to.is_some() && !minutes.is_empty() => {
            minutes
        }
        _ => {
            return Err(
                Code::BadParameter.because("give from and a later to, as in from=2026-05-01&to=2026-06-01")
            );
        }
    };
    if advertiser_id.is_empty() || params.count("advertiser_id") > 1 {
        return Err(Code::BadParameter.because("give one advertiser_id"));
    }
    // The code has been checked as a filter.
    let currency =
        request.currency.map(|code| parse_currency(code.trim()).unwrap_or(&billing.currency).to_owned());
    let (default_currency, dry_run, format) =
        (billing.currency.clone(), request.dry_run == Some(true), sheet_format(request.format, None));
    let request =
        InvoiceRequest { advertiser_id, minutes, tz, currency, default_currency, dry_run, by: params.by() };
    let work = server.recount_to_change(move |app| {
        let (Invoiced { index, invoice, body, .. }, warnings) = clicktally_app::invoice(app, request)?;
        let heading = InvoiceHeading::new(&invoice, index, &app.service.state(), &params);
        answer(heading, &body, warnings, format)
    });
    work.await
}

pub(crate) async fn list(Call { server, params, .. }: Call, request: ListRequest) -> Answer<InvoiceList> {
    let (filter, state) = (params.question(&params.words())?.filter, server.service()?.state());
    let after = request
        .after
        .map(|id| index_of(&id).ok_or_else(|| Code::BadParameter.because("after: give an invoice's id")));
    let after = after.transpose()?.map(|index| index..index + 1);
    let all = request.order.unwrap_or(Order::Asc).following(&state.ledger.invoices, after);
    let mut wanted =
        all.filter(|(_, it)| filter.passes(["", "", &it.invoice.advertiser_id].map(str::as_bytes)));
    let page = wanted.by_ref().take(request.limit.unwrap_or(1000));
    let invoices =
        page.map(|(index, it)| InvoiceHeading::new(&it.invoice, Some(index), &state, &params)).collect();
    Ok(Reply::json(&InvoiceList {
        epoch: state.history.latest().snapshot.epoch,
        invoices,
        more: wanted.next().is_some(),
    }))
}

pub(crate) async fn get(
    Call { server, params, name, .. }: Call,
    request: GetRequest,
) -> Answer<InvoiceAnswer> {
    let work = server.report(move |app| {
        let (state, index) = (app.service.state(), index_of(&name));
        let is_visible = |invoice: &Invoice| {
            params.caller.advertiser.as_ref().is_none_or(|it| *it == invoice.advertiser_id)
        };
        let issued = index
            .and_then(|index| state.ledger.invoices.get(index))
            .filter(|it| is_visible(&it.invoice))
            .cloned();
        let issued = issued.ok_or_else(|| Code::NotFound.because(format!("there is no invoice {name:?}")))?;
        let heading = InvoiceHeading::new(&issued.invoice, index, &state, &params);
        drop(state);
        answer(
            heading,
            &app.service.read_invoice(&issued)?,
            Vec::new(),
            sheet_format(request.format, request.raw_csv),
        )
    });
    work.await
}

fn index_of(id: &str) -> Option<usize> {
    let index = id.rsplit('-').next()?.parse::<usize>().ok()?.checked_sub(1)?;
    invoice_id(index).eq_ignore_ascii_case(id).then_some(index)
}

/// Renders an invoice. A file has the lines and then what is carried, so each of its columns sums to the total.
fn answer(
    heading: InvoiceHeading,
    body: &InvoiceBody,
    warnings: Vec<String>,
    format: Format,
) -> Answer<InvoiceAnswer> {
    let ids = Vec::from_iter(body.carried.iter().map(|it| invoice_id(it.invoice)));
    let own = || body.lines.iter().map(|line| ([heading.id.as_deref().unwrap_or(""), ""], line));
    let carried = || {
        body.carried
            .iter()
            .zip(&ids)
            .flat_map(|(it, id)| it.lines.iter().map(|line| ([&**id, &*it.cause], line)))
    };
    if format != Format::JsonLines {
        let rows = sheet(format, true, &heading.currency, own().chain(carried()))?;
        return Ok(Reply::with_rows(format, heading.epoch, &warnings, &(), rows).0.into());
    }
    let list = |rows: Vec<u8>| {
        serde_json::Deserializer::from_slice(&rows)
            .into_iter()
            .collect::<Result<_, _>>()
            .map_err(std::io::Error::from)
    };
    let lines = list(sheet(format, false, &heading.currency, own())?)?;
    let carried = list(sheet(format, true, &heading.currency, carried())?)?;
    Ok(Reply::json(&InvoiceAnswer { heading, lines, carried, warnings }))
}

/// Renders lines, each with the invoice whose range it belongs to and its cause, which are shown if it `has_causes`.
fn sheet<'a>(
    format: Format,
    has_causes: bool,
    currency: &str,
    rows: impl Iterator<Item = ([&'a str; 2], Line<'a>)>,
) -> Result<Vec<u8>, ApiError> {
    let skipped = if has_causes { 0 } else { 2 };
    let texts = ["invoice", "cause", "campaign_id", "ad_id", "currency"].map(Column::Text);
    render::sheet(format, texts.into_iter().skip(skipped).chain(METRICS.map(Column::of)), |sheet| {
        for ([invoice, cause], line) in rows {
            let texts = [invoice, cause, line.labels[1], line.labels[2], currency]
                .map(|it| Cell::Text(it.as_bytes()));
            sheet.row(
                texts.into_iter().skip(skipped).chain(METRICS.map(|it| Cell::of(it, line.metrics().get(it)))),
            )?;
        }
        Ok(())
    })
}

impl InvoiceHeading {
    fn new(invoice: &Invoice, index: Option<usize>, state: &ServiceState, params: &Params) -> Self {
        let issued = index.map(|index| &state.ledger.invoices[index]);
        Self {
            id: index.map(invoice_id),
            advertiser_id: invoice.advertiser_id.clone(),
            from: format_minute(invoice.minutes.start),
            to: format_minute(invoice.minutes.end),
            tz: invoice.tz.clone(),
            currency: invoice.currency.clone(),
            epoch: invoice.epoch,
            issued: issued.and_then(|it| format_instant(it.arrival_ms)),
            by: issued.filter(|_| params.sees_all()).and_then(|it| state.authors.get(&it.epoch)).cloned(),
            total: InvoiceTotal { billable_clicks: invoice.billable_clicks, cost: invoice.cost.to_string() },
        }
    }
}
