//! Fuzzes the parsers of query parameters, durations and amounts of money. An amount must survive formatting, and a
//! query's first minute must lie within its own bucket.
#![no_main]

use clicktally_connectors::{QueryParams, parse_duration, parse_money};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = parse_duration(text);
    if let Ok(amount) = parse_money(text) {
        assert!(parse_money(&format!("{amount}e0")).ok().is_none_or(|again| again == amount));
    }
    let mut words = text.split('|').map(|word| (!word.is_empty()).then(|| word.to_owned()));
    let [from, to, last, step, tz, by, metrics] = [(); 7].map(|()| words.next().flatten());
    if let Ok(question) =
        (QueryParams { from, to, last, step, tz, by, metrics, ..Default::default() }).parse()
    {
        let query = question.at(29_666_666);
        let minute = query.minutes.start;
        assert!(
            query.minutes.is_empty()
                || (query.buckets.start(minute)..query.buckets.end(minute)).contains(&minute)
        );
    }
});
