//! `GET /v1/explain`: lists the individual events and adjustments that make up a count, a page at a time.

use clicktally_app::{Explained, Explanation, Hidden, Scoring, Subject, explain_count};
use clicktally_connectors::{format_event, format_instant, format_minute};
use clicktally_dataflow::{
    ALL_TIME, Dimension, Event, Filter, FullEvent, Id, Key, Kind, Metrics, Query, Record,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, Call, Code, DimensionValues, EventRow, Heading, MetricValues, Reply, parse_word};

#[derive(Deserialize, IntoParams)]
pub(crate) struct ExplainRequest {
    /// The type of event. The default is `click`.
    r#type: Option<String>,
    /// Explains only the event with this id. Unless a range is given, all time is searched.
    click_id: Option<String>,
    /// An alias of `click_id`.
    event_id: Option<String>,
    /// How many events to list. The default is 1,000.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<usize>,
    /// The `cursor` of the previous response, to get the next page.
    cursor: Option<String>,
}

/// A count, and one page of the events behind it. Adjustments are listed only on the first page.
#[derive(Serialize, ToSchema)]
pub(crate) struct ExplainAnswer {
    #[serde(flatten)]
    heading: Heading,
    /// The count, under the name of its metric, such as `clicks`.
    #[serde(flatten)]
    count: MetricValues,
    made_of: MadeOf,
    voided: i64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    cursor: Option<String>,
    events: Vec<ExplainedEvent>,
    adjustments: Vec<ExplainedAdjustment>,
}

/// The parts that add up to a count: valid events (`counted`), invalid events, and the net of the adjustments.
#[derive(Serialize, ToSchema)]
struct MadeOf {
    counted: i64,
    invalid: i64,
    adjustments: i64,
}

#[derive(Serialize, ToSchema)]
struct ExplainedEvent {
    #[serde(flatten)]
    event: EventRow,
    /// The event's status: `counted`, `invalid` or `voided`.
    status: &'static str,
    reason: Option<&'static str>,
    correction: Option<String>,
    /// The name of the model that gave the event its `fraud_score`, or its `shadow_score`.
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    /// The score of a model in shadow, which changes no verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    shadow_score: Option<f64>,
    late: bool,
    copies: u64,
    /// The other copies of this event that conflict with it and lost to it in deduplication.
    lost: Vec<EventRow>,
    cost: String,
    epoch: Option<u64>,
    arrived: Option<String>,
    source: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct ExplainedAdjustment {
    #[serde(flatten)]
    labels: DimensionValues,
    time: String,
    clicks: i64,
    cost: String,
    correction: String,
}

pub(crate) async fn get(call: Call, request: ExplainRequest) -> Answer<ExplainAnswer> {
    let ((mut minutes, filter), params) = (call.selection()?, &call.params);
    let kind: Kind = parse_word("type", request.r#type.as_deref().unwrap_or("click"))?;
    let key = request.click_id.or(request.event_id).map(|id| Key::new(kind, Id::new(id.trim()))).transpose();
    let key = key.map_err(|error| Code::BadParameter.because(format!("click_id: {error}")))?;
    if key.is_some() && ["from", "to", "last"].iter().all(|name| params.get(name).is_none()) {
        minutes = ALL_TIME;
    }
    // An advertiser's token is not shown a copy that names another advertiser.
    let visible = if params.sees_all() { Filter::default() } else { filter.only(Dimension::AdvertiserId) };
    let (limit, after, max_rows) =
        (request.limit.unwrap_or(1000), request.cursor, call.server.settings.limits.rows);
    if after.as_ref().is_some_and(|it| it.len() < 16 || !it.bytes().all(|byte| byte.is_ascii_hexdigit())) {
        return Err(Code::BadParameter.because("cursor: give the one that the page before ended with"));
    }
    let hidden = params.caller.hidden.clone();
    call.server
        .report(move |app| {
            let (query, is_one) = (
                Query { minutes: minutes.clone(), filter: filter.clone(), ..Query::default() },
                key.is_some(),
            );
            let Explanation { at, events, adjustments } =
                explain_count(app, Subject { minutes, kind, filter, key })?;
            let count =
                |test: fn(&Explained) -> bool| events.iter().filter(|event| test(event)).count() as i64;
            let (counted, invalid) = (count(|it| !it.is_voided), count(|it| it.invalid.is_some()));
            let (adjusted, mut warnings) =
                (adjustments.iter().map(|(_, it)| it.clicks).sum::<i64>(), Vec::new());
            if kind == Kind::Click && !is_one {
                let Metrics { clicks, invalid_clicks, .. } =
                    at.snapshot.counts.table(&query, 1)?.rows().next().unwrap_or_default().metrics;
                if (clicks, invalid_clicks) != (counted + adjusted, invalid) {
                    let served = format!("{clicks} clicks are served, {invalid_clicks} of them invalid");
                    warnings.push(format!("{served}; run `clicktally reconcile`"));
                }
            }
            let cursor = |event: &Explained| cursor(event, &hidden);
            let later = &events[after.as_ref().map_or(0, |after| match hidden.is_empty() {
                true => events.partition_point(|event| cursor(event) <= *after),
                false => {
                    let start = events.partition_point(|event| cursor(event)[..16] < after[..16]);
                    start
                        + events[start..]
                            .iter()
                            .position(|event| cursor(event) == *after)
                            .map_or(0, |at| at + 1)
                }
            })..];
            let adjustments = adjustments.into_iter().filter(|_| after.is_none()).take(max_rows);
            let adjustments = adjustments.map(|(correction, it)| ExplainedAdjustment {
                labels: DimensionValues(
                    Dimension::ALL
                        .iter()
                        .map(|it| it.word())
                        .zip(it.values())
                        .chain(it.extras().iter())
                        .collect(),
                ),
                time: format_minute(it.minute),
                clicks: it.clicks,
                cost: it.cost.to_string(),
                correction,
            });
            let metric = format!("{kind}s").replace("ys", "ies");
            Ok(Reply::json(&ExplainAnswer {
                heading: Heading::new(at.snapshot.epoch, &query.minutes),
                count: MetricValues([(metric, counted + adjusted)].into_iter().collect()),
                made_of: MadeOf { counted: counted - invalid, invalid, adjustments: adjusted },
                voided: count(|it| it.is_voided),
                warnings,
                cursor: later.get(limit).map(|_| cursor(&later[limit - 1])),
                events: later
                    .iter()
                    .take(limit)
                    .map(|event| ExplainedEvent::new(event, &visible, &hidden, app.scoring.as_deref()))
                    .collect(),
                adjustments: adjustments.collect(),
            }))
        })
        .await
}

/// Returns an event's paging cursor: its time and its key, in hex. Cursors sort in the same order as their events. A
/// key may hold a hidden field, so a caller with such fields gets its hash.
fn cursor(event: &Explained, hidden: &Hidden) -> String {
    let (record, hash) = (event.record.record(), blake3::hash(event.record.record().key()));
    let key = if hidden.is_empty() { record.key() } else { &hash.as_bytes()[..16] };
    key.iter().fold(format!("{:016x}", record.ts_ms()), |text, byte| text + &format!("{byte:02x}"))
}

impl ExplainedEvent {
    fn new(explained: &Explained, visible: &Filter, hidden: &Hidden, scoring: Option<&Scoring>) -> Self {
        let Explained { record, is_voided, invalid, copies, lost, first, correction, model } = explained;
        let shadow = scoring.filter(|it| it.settings.is_shadow);
        let shadow_score =
            shadow.and_then(|it| it.status.lock().score_of(record.record())).map(|score| score.value());
        let lost = lost.iter().map(|copy| copy.record()).filter(|copy| visible.passes(copy.dimensions()));
        let event = record.record().event();
        Self {
            event: event_row(record.record(), hidden),
            status: if *is_voided { "voided" } else { invalid.map_or("counted", |_| "invalid") },
            reason: invalid.map(|reason| reason.word()),
            correction: correction.clone(),
            model: shadow_score.and(shadow).map(|it| it.settings.model.name().into()).or(model.clone()),
            shadow_score,
            late: event.late,
            copies: *copies,
            lost: lost.map(|copy| event_row(copy, hidden)).collect(),
            cost: explained.cost().to_string(),
            epoch: first.as_ref().map(|(epoch, ..)| *epoch),
            arrived: first.as_ref().and_then(|(_, arrival_ms, _)| format_instant(*arrival_ms)),
            source: first.as_ref().map(|(.., source)| source.clone()),
        }
    }
}

fn event_row(record: Record<'_>, hidden: &Hidden) -> EventRow {
    let shown = hidden.event(record);
    let event = shown.record().full();
    let mut row = format_event(&FullEvent { event: Event { bot: false, ..event.event }, ..event });
    if event.kind == Kind::Click {
        row["click_id"] = event.id.to_string().into();
    }
    EventRow(row)
}
