//! Formats events and corrections as JSON rows that the readers parse back into the same values.

use clicktally_dataflow::{
    Action, Adjustment, Block, Correction, Dimension, Event, FullEvent, Id, Kind, Money, Target,
};
use serde_json::{Value, json};

/// The user agent written for a bot's event. An event stores only whether its user agent was a declared bot, so this
/// stand-in must itself be classified as one.
const BOT: &str = "some declared bot, such as Googlebot/2.1";

/// Returns a JSON row with only the event's type and id, which is how a void identifies an event.
pub fn format_id(event: &Event<'_>) -> Value {
    let (name, id) = match (event.kind, event.id) {
        (_, Id::Tuple(parts)) => ("id_parts", parts.split('\0').collect()),
        (Kind::Click, id) => ("click_id", id.to_string().into()),
        (_, id) => ("event_id", Value::from(id.to_string())),
    };
    [("type", event.kind.word().into()), (name, id)].into_iter().collect()
}

/// Returns a JSON row with every field that the event has. Missing fields are left out.
pub fn format_event(event: &FullEvent<'_>) -> Value {
    let mut row = format_id(event);
    let given = |text: &str| (!text.is_empty()).then(|| Value::from(text));
    let price = event.price_micros.map(|micros| Money::from_nanos(i128::from(micros) * 1000));
    let others = [
        ("ts", jiff::Timestamp::from_millisecond(event.ts_ms).ok().map(|time| time.to_string().into())),
        ("click_id", event.click_id.map(|id| id.to_string().into())),
        ("price", price.map(|price| price.to_string().into())),
        ("pricing", event.pricing.map(|pricing| pricing.word().into())),
        ("user_id", given(event.user_id)),
        ("ip", event.ip.map(|ip| ip.to_string().into())),
        ("user_agent", event.bot.then(|| BOT.into())),
        ("fraud_score", event.fraud_score.map(|score| score.value().into())),
    ];
    let dimensions = Dimension::ALL.iter().map(|it| it.word()).zip(event.dimensions.map(given));
    let auction =
        ["exchange", "auction_id", "imp_id"].into_iter().zip(event.auction.unwrap_or_default().map(given));
    dimensions
        .chain(others)
        .chain(auction)
        .filter_map(|(name, value)| Some((name, value?)))
        .for_each(|(name, value)| row[name] = value);
    event.extras.iter().chain(event.kept.iter()).for_each(|(name, value)| row[name] = value.into());
    row
}

/// Returns the JSON rows of a diff file that is equivalent to the correction.
pub fn format_correction(correction: &Correction) -> impl Iterator<Item = Value> {
    let actions = correction.actions.iter().map(|(key, action)| {
        let id = || format_id(&Event { kind: key.kind(), ..Event::click(key.id(), "", 0) });
        match action {
            Action::Void => (id(), json!({"diff": -1})),
            Action::Assert(version) => (format_event(&version.record().full()), json!({"diff": 1})),
            Action::Score(score) => (id(), json!({"fraud_score": score.value(), "diff": 0})),
        }
    });
    let adjustments = correction.adjustments.iter().map(|adjustment @ Adjustment { minute, clicks, cost, .. }| {
        let row = Dimension::ALL.iter().map(|it| it.word()).zip(adjustment.values()).filter(|(_, it)| !it.is_empty());
        let row = row.chain(adjustment.extras().iter());
        (
            row.collect(),
            json!({"time": super::text::format_minute(*minute), "cost": cost.to_string(), "diff": clicks}),
        )
    });
    let blocks = correction.blocks.iter().map(|Block { target, from_ms, to_ms }| {
        let [from, to] = [from_ms, to_ms]
            .map(|ms| jiff::Timestamp::from_millisecond(*ms).ok().map(|time| time.to_string()));
        let name = if let Target::User(_) = target { "block_user" } else { "block_ip" };
        (json!({name: target.to_string()}), json!({"from": from, "to": to, "diff": 1}))
    });
    actions.chain(adjustments).chain(blocks).map(|(mut row, more): (Value, Value)| {
        more.as_object().into_iter().flatten().for_each(|(name, value)| row[name] = value.clone());
        row
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::read::{Epochs, ReadError, ReadingFlags, Source, read_events};

    #[test]
    fn events_read_back_as_they_were() {
        let read = |text: String| {
            let (source, mut all) = (Source::memory("test", text.into(), u64::MAX), Vec::new());
            let read = read_events::<ReadError>(
                &source,
                &ReadingFlags::default().parse().unwrap(),
                Epochs::ONE,
                0,
                |parsed| {
                    all.extend(
                        parsed
                            .events
                            .iter()
                            .flat_map(|(_, records)| records.iter())
                            .map(|record| record.to_owned()),
                    );
                    Ok(())
                },
            );
            read.map(|_| all).unwrap()
        };
        let events = read(
            [
                r#"{"click_id":"c","ad_id":"é\"","ts":1780000000123,"country":"de","price":"0.000001","pricing":"cpc","ip":"::1","user_agent":"curl/8","fraud_score":0.00001}"#,
                r#"{"type":"impression","exchange":"x","auction_id":"1","imp_id":"2","ad_id":"a","ts":1780000000,"ip":"1.2.3.*"}"#,
                r#"{"type":"conversion","click_id":"0F8FAD5B-D9CB-469F-A165-70867728950E","ts":1780000000,"user_id":"u"}"#,
                r#"{"type":"impression","exchange":"${x","auction_id":"1","imp_id":"2}","ad_id":"a","ts":1780000000}"#,
            ]
            .join("\n"),
        );
        assert!(events.len() == 4 && events[0].record().event().bot);
        assert_eq!(
            read(events.iter().map(|it| format!("{}\n", format_event(&it.record().full()))).collect()),
            events
        );
    }
}
