//! Flags that several commands share.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clicktally_connectors::{QueryParams, ReadError, ReadingFlags, Source, parse_duration};
use clicktally_dataflow::Dimension;

use crate::config::Config;
use crate::outcome::Error;

/// How a file's own columns become an event's fields.
#[derive(Default, clap::Args)]
#[command(next_help_heading = "Reading")]
pub(crate) struct ReadingArgs {
    /// Take a field from another column; a dotted path reaches into JSON, a list or a URL's query, and a+b joins two
    #[arg(long, value_name = "FIELD=COLUMN", value_delimiter = ',')]
    map: Vec<String>,
    /// Give every row this value, whatever the file says
    #[arg(long, value_name = "FIELD=VALUE", value_delimiter = ',')]
    set: Vec<String>,
    /// Also count by this column, as by the built-in dimensions; can be repeated, up to 16 times
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    dimension: Vec<String>,
    /// Keep this column, or user_agent, in the archive and for `explain`; can be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    keep: Vec<String>,
    /// Name the columns of a file without a header; _ skips a column
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    columns: Vec<String>,
    /// Split cells at this character, or at `tab` or `space` [default: detected]
    #[arg(long, value_name = "CHARACTER")]
    delimiter: Option<String>,
    /// The text's encoding, such as windows-1252 or shift_jis [default: UTF-8]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
    /// Read the list at this path of each JSON value as the rows; ^.NAME is then a member of the value
    #[arg(long, value_name = "PATH")]
    rows: Option<String>,
    /// Replace a field's values, as in type:tap=click,country:Germany=DE
    #[arg(long, value_name = "FIELD:FROM=TO", value_delimiter = ',')]
    translate: Vec<String>,
    /// The unit of price and cost: micros, cents or whole [default: whole]
    #[arg(long, value_name = "UNIT")]
    price_unit: Option<String>,
    /// Keep only rows with COLUMN=VALUE, or COLUMN!=VALUE
    #[arg(long = "where", value_name = "CONDITION", value_delimiter = '\n')]
    conditions: Vec<String>,
    /// Also treat this text as a missing value, in every field; can be repeated
    #[arg(long, value_name = "TEXT", value_delimiter = '\n', allow_hyphen_values = true)]
    missing: Vec<String>,
    /// Drop the .0 of whole numbers in these columns, as in 1001.0
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    integer: Vec<String>,
    /// Parse times with this strftime format, such as %Y%m%d%H%M%S%3f
    #[arg(long, value_name = "FORMAT")]
    ts_format: Option<String>,
    /// Time zone of times without an offset [default: UTC]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    input_tz: Option<String>,
    /// For a log without ids: the columns to build an id from, `content` for each row's text, or `row` for its number
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    id_from: Vec<String>,
    /// A name that identifies stdin's content, for --id-from row
    #[arg(long, value_name = "NAME")]
    source_id: Option<String>,
    /// Reject times further ahead of the clock than this [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_future: Option<Duration>,
}

impl ReadingArgs {
    /// Returns the flags, with the config file's dimensions and kept fields unless a flag names some.
    pub(crate) fn with_config(self, config: &Config) -> ReadingFlags {
        let flags = ReadingFlags::from(self);
        let or_else = |given: Vec<String>, configured: &Vec<String>| {
            if given.is_empty() { configured.clone() } else { given }
        };
        ReadingFlags {
            dimensions: or_else(flags.dimensions, &config.dimensions),
            keep: or_else(flags.keep, &config.keep),
            ..flags
        }
    }
}

impl From<ReadingArgs> for ReadingFlags {
    fn from(args: ReadingArgs) -> Self {
        Self {
            map: args.map,
            set: args.set,
            dimensions: args.dimension,
            keep: args.keep,
            columns: args.columns,
            delimiter: args.delimiter,
            encoding: args.encoding,
            rows: args.rows,
            translate: args.translate,
            price_unit: args.price_unit,
            conditions: args.conditions,
            missing: args.missing,
            integer: args.integer,
            ts_format: args.ts_format,
            input_tz: args.input_tz,
            id_from: args.id_from,
            source_id: args.source_id,
            max_future: args.max_future,
            ..Self::default()
        }
    }
}

/// The flags that describe a query.
#[derive(clap::Args)]
#[command(next_help_heading = "Query")]
pub(crate) struct QueryArgs {
    /// Start of the range: a time, or a date in --tz
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// End of the range, exclusive
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
    /// The range that ends with the newest event's minute, such as 5m or 1h
    #[arg(long, value_name = "DURATION")]
    last: Option<String>,
    /// Length of a row's bucket, such as 5m, 1h, 1d, 1w or 1mo, or `all` [default: 1m]
    #[arg(long, value_name = "DURATION")]
    step: Option<String>,
    /// Dimensions to group by, or `none` [default: ad_id,country]
    #[arg(long, value_name = "DIMENSIONS")]
    by: Option<String>,
    /// Time zone of buckets and dates [default: UTC]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    tz: Option<String>,
    /// Any of clicks, invalid_clicks, billable_clicks, impressions, invalid_impressions, deliveries, conversions, cost,
    /// unique_users, ctr, cvr, cpc and ecpm [default: clicks]
    #[arg(long, value_name = "METRICS")]
    metrics: Option<String>,
    /// `zero` gives each series a row for every bucket
    #[arg(long, value_name = "zero")]
    fill: Option<String>,
    /// Only this ad; like the filters below, it can be repeated
    #[arg(long, value_name = "VALUE")]
    ad_id: Vec<String>,
    /// Only this campaign
    #[arg(long, value_name = "VALUE")]
    campaign_id: Vec<String>,
    /// Only this advertiser
    #[arg(long, value_name = "VALUE")]
    advertiser_id: Vec<String>,
    /// Only this publisher
    #[arg(long, value_name = "VALUE")]
    publisher_id: Vec<String>,
    /// Only this country
    #[arg(long, value_name = "VALUE")]
    country: Vec<String>,
    /// Only this device
    #[arg(long, value_name = "VALUE")]
    device: Vec<String>,
    /// Only this value of any dimension, a declared one or currency too
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    filter: Vec<(String, String)>,
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.trim().into(), value.into()))
        .ok_or("give NAME=VALUE, as in country=DE")
}

impl From<QueryArgs> for QueryParams {
    fn from(args: QueryArgs) -> Self {
        let QueryArgs { from, to, last, step, by, tz, metrics, fill, .. } = args;
        let values =
            [args.ad_id, args.campaign_id, args.advertiser_id, args.publisher_id, args.country, args.device];
        let filters = Dimension::ALL
            .iter()
            .zip(values)
            .flat_map(|(&of, values)| values.into_iter().map(move |it| (of, it)));
        Self {
            from,
            to,
            last,
            step,
            by,
            tz,
            metrics,
            fill,
            filters: filters.collect(),
            named_filters: args.filter,
            ..Self::default()
        }
    }
}

/// Returns the sources that `paths` name, with folders expanded into their files.
pub(crate) fn sources(paths: &[PathBuf]) -> Result<Vec<Source>, ReadError> {
    Ok(paths.iter().map(|path| Source::expand(path)).collect::<Result<Vec<_>, _>>()?.concat())
}

/// Returns the source that `path` names, which must be one file.
pub(crate) fn one_source(path: &Path) -> Result<Source, Error> {
    let [source] = Source::expand(path)?
        .try_into()
        .map_err(|_| Error::Usage(format!("{}: give one file", path.display())))?;
    Ok(source)
}

/// Resolves the address that a server is to listen on.
pub(crate) fn address(flag: &str, text: &str) -> Result<SocketAddr, Error> {
    let address = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| {
        Error::Usage(format!("{flag}: {text:?} is not a host and port, such as 127.0.0.1:8080"))
    })
}
