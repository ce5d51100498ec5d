//! Guesses the reading flags that a file needs, from the names and values of its columns.
//!
//! A guess is only ever shown to the user. Reading a file never guesses.

use clicktally_dataflow::Kind;
use jiff::tz::TimeZone;

use super::super::field::{Field, normalize_name};
use super::super::flags::{Reading, ReadingFlags};
use super::super::layout::Layout;
use super::super::time;
use super::sample::{Column, Sample};

/// The names that other systems give to each field, in normalized form and with the likeliest first.
const SYNONYMS: [(Field, &str); 12] = [
    (Field::AdId, "adid ad creativeid creative crid bannerid banner adname utmcontent itemid app"),
    (Field::ClickId, "clickid eventid gclid clid cid uuid messageid xedgerequestid requestid id"),
    (Field::CampaignId, "campaignid campaign utmcampaign campaignname"),
    (Field::AdvertiserId, "advertiserid advertiser"),
    (Field::PublisherId, "publisherid publisher pubid pub siteid site"),
    (Field::Country, "country countrycode geocountry ccountry"),
    (Field::Device, "device devicetype"),
    (Field::UserId, "userid user uid visitorid anonymousid"),
    (Field::Ip, "ip cip clientip ipaddress remoteaddr"),
    (Field::UserAgent, "useragent cs(useragent) ua httpuseragent"),
    (Field::Price, "price pricemicros costmicros bidmicros pricecents costcents cost"),
    (Field::Type, "type action kind eventtype"),
];

/// The words that other systems use for the types of events.
const TYPE_WORDS: [(&str, &str); 3] = [
    ("click", "tap clk clicked adclick"),
    ("impression", "view imp show viewed adview"),
    ("conversion", "purchase install sale order"),
];

/// The time formats that are tried. One is suggested only if no other fits, so day and month are never guessed.
const TIME_FORMATS: [&str; 13] = [
    "%Y%m%d%H%M%S%3f",
    "%Y%m%d%H%M%S",
    "%Y/%m/%d %H:%M:%S",
    "%Y/%m/%d %H:%M",
    "%d.%m.%Y %H:%M:%S",
    "%d.%m.%Y %H:%M",
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%Y %H:%M:%S",
    "%d/%m/%Y %H:%M",
    "%m/%d/%Y %H:%M",
    "%m/%d/%Y %I:%M:%S %p",
    "%d/%m/%Y %I:%M:%S %p",
    "%a, %d %b %Y %H:%M:%S %z",
];

/// Returns the flags with one more that divides the file into rows and columns, or `None` if none seems needed.
pub(super) fn structure(sample: &Sample, flags: &ReadingFlags) -> Option<ReadingFlags> {
    let mut flags = flags.clone();
    match sample.header.as_deref() {
        Some([only]) if flags.delimiter.is_none() => {
            flags.delimiter = Some(
                only.chars().find(|c| "\u{1}^~".contains(*c)).or(only.contains(' ').then_some(' '))?.into(),
            );
        }
        Some(names)
            if flags.columns.is_empty()
                && names.iter().any(|name| {
                    TIME_FORMATS.map(Some).into_iter().chain([None]).any(|it| is_time(name.trim(), it))
                }) =>
        {
            flags.columns = (1..=names.len()).map(|number| format!("c{number}")).collect();
        }
        None if flags.rows.is_none() && !sample.is_table => {
            // A list holds the rows if the ad is inside it, and each of its items has an id or a time of its own.
            let list = |column: &Column| column.name.rsplit_once(".0.").map(|(list, _)| list.to_owned());
            let path = list(named(sample, SYNONYMS[0].1, |_| true)?)?;
            let is_inside = |column: &Column| list(column).as_ref() == Some(&path);
            let has_time =
                sample.columns.iter().any(|it| is_inside(it) && all(it, |text| is_time(text, None)));
            (has_time || named(sample, SYNONYMS[1].1, is_inside).is_some()).then_some(())?;
            flags.rows = Some(path.replace(".0", ""));
        }
        _ => return None,
    }
    Some(flags)
}

/// Adds the flags that supply the fields which the file lacks, and returns what could not be decided.
pub(super) fn fields(sample: &Sample, reading: &Reading, flags: &mut ReadingFlags) -> Vec<String> {
    let layout = Layout::new(reading, false);
    let present =
        sample.columns.iter().filter_map(|it| layout.slot(&it.name)).fold(0, |all, slot| all | 1 << slot);
    let gives = |field| layout.gives(present, field) || reading.mapped(field).is_some();
    let has_id = !flags.id_from.is_empty()
        || [Field::ClickId, Field::EventId, Field::IdParts, Field::AuctionId].into_iter().any(gives);
    let mut doubts = Vec::new();
    for (field, names) in
        SYNONYMS.into_iter().filter(|&(field, _)| !(gives(field) || field == Field::ClickId && has_id))
    {
        let fits = |column: &Column| match field {
            _ if layout.slot(&column.name).is_some()
                || flags.map.iter().any(|it| it.ends_with(&format!("={}", column.name))) =>
            {
                false
            }
            // A column with a vague name is an id only if its values mostly differ.
            Field::ClickId => {
                ["clickid", "eventid", "clid"].iter().any(|it| normalize_name(&column.name).ends_with(it))
                    || column.distinct().len() * 2 > column.values.len()
            }
            Field::Type => all(column, |word| word.parse::<Kind>().is_ok() || type_of(word).is_some()),
            Field::Price => all(column, |text| text.parse::<f64>().is_ok()),
            _ => true,
        };
        match (named(sample, names, fits), field) {
            (Some(column), _) => flags.map.push(format!("{}={}", field.word(), column.name)),
            (None, Field::ClickId) => {
                flags.id_from =
                    vec![if sample.column("content").is_some() { "content-hash" } else { "content" }.into()]
            }
            (None, Field::AdId) => {
                doubts.push("no column looks like the ad; name it with --map ad_id=COLUMN".to_owned())
            }
            (None, _) => {}
        }
    }
    let source = |flags: &ReadingFlags, field: Field| {
        let mapped =
            flags.map.iter().filter_map(|it| it.split_once('=')).find(|it| Field::named(it.0) == Some(field));
        let is_own = |column: &&Column| Field::named(&column.name) == Some(field);
        mapped.map_or(sample.columns.iter().find(is_own), |(_, column)| sample.column(column))
    };
    doubts.extend(time_flags(sample, source(flags, Field::Ts), gives(Field::Ts), flags));
    let hint = || ["event_type", "event_name", "event"].into_iter().find_map(|name| sample.column(name));
    if let Some(column) = source(flags, Field::Type).or_else(hint).filter(|_| flags.translate.is_empty()) {
        let words = column.distinct().into_iter();
        flags.translate = words.filter_map(|word| Some(format!("type:{word}={}", type_of(word)?))).collect();
    }
    if let Some(column) = source(flags, Field::Price).filter(|_| flags.price_unit.is_none()) {
        flags.price_unit = ["micros", "cents"]
            .into_iter()
            .find(|unit| column.name.to_lowercase().ends_with(unit))
            .map(Into::into);
    }
    if let Some(ads) = source(flags, Field::AdId).filter(|_| flags.conditions.is_empty()) {
        doubts.extend(request_flags(sample, ads, flags));
        let is_mark =
            |column: &Column| column.distinct().len() == 2 && column.texts().all(|it| it == "0" || it == "1");
        flags
            .conditions
            .extend(named(sample, "click clicked isclick", is_mark).map(|it| format!("{}=1", it.name)));
    }
    if let Some((list, _)) = flags.map.iter().find_map(|it| it.split_once('=')?.1.rsplit_once(".0.")) {
        doubts.push(format!("only the first item of {list} is read; if each item is an event, read them with --rows, from JSON or Avro"));
    }
    doubts
}

/// Adds the flags for the time, whose `column` may already be known. Returns what could not be decided.
fn time_flags(
    sample: &Sample,
    column: Option<&Column>,
    is_given: bool,
    flags: &mut ReadingFlags,
) -> Option<String> {
    let formats = |column: &Column| {
        TIME_FORMATS.into_iter().filter(|it| all(column, |text| is_time(text, Some(it)))).collect::<Vec<_>>()
    };
    let is_standard = |column: &Column| all(column, |text| is_time(text, flags.ts_format.as_deref()));
    let joined;
    let column = match column {
        None if is_given => return None,
        None => {
            let is_named = |it: &&Column| {
                ["time", "date", "ts", "_at"].iter().any(|word| it.name.to_lowercase().contains(word))
            };
            let mut times: Vec<_> =
                sample.columns.iter().filter(|it| is_standard(it) || !formats(it).is_empty()).collect();
            times.sort_by_key(|it| {
                (
                    it.name.rsplit('.').next().and_then(Field::named) != Some(Field::Ts),
                    !is_named(it),
                    usize::MAX - it.values.len(),
                )
            });
            let [date, time] = ["date", "time"].map(|name| named(sample, name, |_| true));
            let column = match (times.first(), date.zip(time)) {
                (Some(column), _) => *column,
                (None, Some((date, time))) => {
                    let values = date.values.iter().zip(time.texts()).map(|((row, date), time)| (*row, format!("{date} {time}")));
                    joined = Column { name: format!("{}+{}", date.name, time.name), values: values.collect() };
                    &joined
                }
                _ if flags.rows.is_some() => return Some("no row has a time; take it from the wrapper with --map ts=^.NAME".into()),
                _ => return Some("no column looks like a time; name it with --map ts=COLUMN, and its format with --ts-format".into()),
            };
            flags.map.push(format!("ts={}", column.name));
            column
        }
        Some(column) => column,
    };
    match formats(column)[..] {
        _ if is_standard(column) || flags.ts_format.is_some() => {}
        [only] => flags.ts_format = Some(only.into()),
        [one, other, ..] => {
            return Some(format!(
                "{} could have the day or the month first; give --ts-format '{one}' or '{other}'",
                column.name
            ));
        }
        [] => {}
    }
    let is_local = |text: &str| {
        time_in(text, flags.ts_format.as_deref(), &TimeZone::UTC)
            != time_in(text, flags.ts_format.as_deref(), &TimeZone::fixed(jiff::tz::offset(1)))
    };
    // The times of a W3C log are in UTC by its standard.
    (flags.input_tz.is_none() && !sample.format.starts_with("W3C") && column.texts().any(is_local)).then(
        || format!("{} has no offset and is read in UTC; if it is a local time, add --input-tz", column.name),
    )
}

/// Adds the condition that keeps only a log's clicks, if all requests that name an ad are for one path. Returns a doubt
/// for each way in which those requests differ.
fn request_flags(sample: &Sample, ads: &Column, flags: &mut ReadingFlags) -> Vec<String> {
    let mut doubts = Vec::new();
    for names in [["path", "cs-uri-stem"], ["method", "cs-method"], ["status", "sc-status"]] {
        let Some(column) =
            names.iter().find_map(|name| sample.column(name)).filter(|_| ads.name.contains('.'))
        else {
            continue;
        };
        let of_ads =
            column.values.iter().filter(|(row, _)| ads.values.binary_search_by_key(row, |it| it.0).is_ok());
        match &(Column { name: String::new(), values: of_ads.cloned().collect() }).distinct()[..] {
            [only] if names[0] == "path" => flags.conditions.push(format!("{}={only}", column.name)),
            [] | [_] => {}
            several => {
                flags.conditions.extend((names[0] == "path").then(|| format!("{}!=", ads.name)));
                doubts.push(format!(
                    "the requests that name an ad differ in {0} ({1}), and all count as clicks; leave any out with --where {0}!=VALUE",
                    column.name,
                    several[..several.len().min(5)].join(", ")
                ));
            }
        }
    }
    doubts
}

/// Returns the column that `fits` and whose name, or the end of whose path, comes first among `names`.
fn named<'s>(sample: &'s Sample, names: &str, fits: impl Fn(&Column) -> bool) -> Option<&'s Column> {
    names.split(' ').find_map(|name| {
        let is_named = |column: &Column| {
            let steps: Vec<_> = column.name.rsplit('.').map(normalize_name).collect();
            // The parameters of a referrer belong to another site, and the `id` of a part is not the event's.
            let is_foreign = steps.iter().skip(1).any(|step| step.contains("refer"));
            let is_part = name == "id"
                && steps
                    .get(1)
                    .is_some_and(|step| ["ad", "user", "campaign", "device", "site"].contains(&&**step));
            !is_foreign
                && !is_part
                && (steps[0] == name
                    || steps.get(1).is_some_and(|outer| format!("{outer}{}", steps[0]) == name))
        };
        sample.columns.iter().find(|column| !column.values.is_empty() && is_named(column) && fits(column))
    })
}

/// Returns whether nine in ten of a column's values pass a test, since a real file has some broken rows.
fn all(column: &Column, test: impl Fn(&str) -> bool) -> bool {
    !column.values.is_empty()
        && column.texts().filter(|text| test(text)).count() * 10 >= column.values.len() * 9
}

fn type_of(word: &str) -> Option<&'static str> {
    TYPE_WORDS.iter().find(|(_, words)| words.split(' ').any(|it| it == normalize_name(word))).map(|it| it.0)
}

/// Returns whether a text is a time between the year 2000 and tomorrow.
fn is_time(text: &str, format: Option<&str>) -> bool {
    let tomorrow_ms = jiff::Timestamp::now().as_millisecond() + 86_400_000;
    time_in(text, format, &TimeZone::UTC).is_some_and(|ms| (946_684_800_000..tomorrow_ms).contains(&ms))
}

fn time_in(text: &str, format: Option<&str>, zone: &TimeZone) -> Option<i64> {
    match format {
        Some(format) => time::formatted(text, format, zone).ok(),
        None => time::standard(text, zone).ok(),
    }
}
