//! The `link` command, and the flags with which `serve` collects clicks from signed links.

use std::io::Write;
use std::time::Duration;

use clicktally_connectors::{
    Epochs, LinkKind, LinkSecrets, ReadError, ReadingFlags, Source, parse_duration, read_events,
};
use clicktally_dataflow::Networks;
use clicktally_serve::LinkSettings;

use crate::config::Config;
use crate::outcome::{Error, Finished, Outcome};

/// The fields that the server takes from the request, so that a link cannot set them.
const OF_THE_REQUEST: [&str; 7] = ["ts", "ip", "user_agent", "prefetch", "type", "diff", "sig"];

#[derive(Default, clap::Args)]
struct Secrets {
    /// The secret that signs links. To rotate it, give the new one and then the old, with a comma between them
    #[arg(
        long,
        value_name = "SECRET",
        value_delimiter = ',',
        env = "CLICKTALLY_LINK_SECRET",
        hide_env_values = true
    )]
    link_secret: Vec<String>,
}

impl Secrets {
    fn parse(&self, config: &Config) -> Result<Option<LinkSecrets>, Error> {
        let secrets = [&self.link_secret, &config.link_secrets].into_iter().find(|it| !it.is_empty());
        secrets
            .map(|it| LinkSecrets::new(it).map_err(|how| Error::Usage(format!("--link-secret: {how}"))))
            .transpose()
    }
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Signed links")]
pub(crate) struct LinkArgs {
    #[command(flatten)]
    secrets: Secrets,
    /// Also serve the redirect and the pixel on this address, which serves nothing else and needs no tokens
    #[arg(long, value_name = "ADDRESS", env = "CLICKTALLY_LINK_LISTEN")]
    link_listen: Option<String>,
    /// Take a visitor's address from X-Forwarded-For if the request comes from this address or network; can be repeated
    #[arg(long, value_name = "NETWORK", value_delimiter = ',', env = "CLICKTALLY_TRUSTED_PROXY")]
    trusted_proxy: Vec<String>,
}

impl LinkArgs {
    pub(crate) fn parse(&self, config: &Config) -> Result<Option<LinkSettings>, Error> {
        let listen = self.link_listen.as_ref().or(config.link_listen.as_ref());
        let proxies =
            if self.trusted_proxy.is_empty() { &config.trusted_proxies } else { &self.trusted_proxy };
        let Some(secrets) = self.secrets.parse(config)? else {
            let idle = || Err(Error::Usage("--link-listen and --trusted-proxy need --link-secret".into()));
            return if listen.is_none() && proxies.is_empty() { Ok(None) } else { idle() };
        };
        let range = |text: &String| {
            let how = || {
                Error::Usage(format!(
                    "--trusted-proxy: {text:?} is no address or network, such as 10.0.0.0/8"
                ))
            };
            Networks::parse_range(text.trim()).ok_or_else(how)
        };
        Ok(Some(LinkSettings {
            secrets,
            listen: listen.map(|text| crate::flags::address("--link-listen", text)).transpose()?,
            trusted_proxies: Networks::new(proxies.iter().map(range).collect::<Result<Vec<_>, _>>()?),
        }))
    }
}

#[derive(clap::Args)]
pub(crate) struct LinkCommand {
    /// The address at which people reach the server
    #[arg(long, value_name = "URL", env = "CLICKTALLY_URL", default_value = "http://127.0.0.1:8080")]
    url: String,
    /// The landing page
    #[arg(long, value_name = "URL", required_unless_present = "pixel", conflicts_with = "pixel")]
    to: Option<String>,
    /// Print the link of an image that records an impression
    #[arg(long)]
    pixel: bool,
    /// The fields of the event, such as ad_id=shoes,click_id=c1; can be repeated
    #[arg(long, value_name = "FIELD=VALUE", value_delimiter = ',', required = true)]
    set: Vec<String>,
    /// Record nothing once the link is this old; it still leads to the landing page [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    expires: Option<Duration>,
    /// A TOML file of settings; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<std::path::PathBuf>,
    #[command(flatten)]
    secrets: Secrets,
}

impl LinkCommand {
    pub(crate) fn run(self) -> Outcome {
        let secrets = self.secrets.parse(&Config::load(self.config.as_deref())?)?;
        let secrets = secrets.ok_or_else(|| {
            Error::Usage("give the server's secret with --link-secret or CLICKTALLY_LINK_SECRET".into())
        })?;
        if !["http://", "https://"].iter().any(|scheme| self.url.starts_with(scheme))
            || self.url.contains(['?', '#'])
        {
            return Err(Error::Usage(
                "--url: give the server's address, such as https://clicks.example".into(),
            ));
        }
        let field = |text: &String| match text.split_once('=').map(|(name, value)| (name.trim(), value)) {
            Some((name, _)) if OF_THE_REQUEST.contains(&name) => {
                Err(format!("{name} comes from the request, so leave it out"))
            }
            Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
            None => Err(format!("{text:?} is not of the form field=value")),
        };
        let bad = |how: String| Error::Usage(format!("--set: {how}"));
        let mut parameters = self.set.iter().map(field).collect::<Result<Vec<_>, _>>().map_err(bad)?;
        check_event(&parameters, self.pixel).map_err(bad)?;
        let expires =
            self.expires.map(|age| jiff::Timestamp::now().as_second().saturating_add_unsigned(age.as_secs()));
        parameters.extend(
            self.to
                .map(|to| ("to".into(), to))
                .into_iter()
                .chain(expires.map(|it| ("expires".into(), it.to_string()))),
        );
        let kind = if self.pixel { LinkKind::Pixel } else { LinkKind::Redirect };
        let target = secrets.sign(kind, &parameters).map_err(|error| Error::Usage(error.to_string()))?;
        writeln!(std::io::stdout(), "{}{target}", self.url.trim_end_matches('/'))?;
        Ok(Finished::Clean)
    }
}

/// Fails if a server would reject the event that these fields make.
fn check_event(fields: &[(String, String)], is_pixel: bool) -> Result<(), String> {
    let mut row = serde_json::Value::from_iter(fields.iter().cloned());
    if row.get("price").is_some() && row.get("pricing").is_none() {
        return Err("a price costs nothing without its pricing; add pricing=cpc, or cpm".into());
    }
    (row["type"], row["ts"]) =
        (if is_pixel { "impression" } else { "click" }.into(), jiff::Timestamp::now().as_second().into());
    let (reading, mut fault) = (ReadingFlags::default().parse().map_err(|error| error.to_string())?, None);
    let read = read_events::<ReadError>(
        &Source::memory("the link", row.to_string().into(), u64::MAX),
        &reading,
        Epochs::ONE,
        0,
        |parsed| {
            fault = fault.take().or(parsed.rejects.into_iter().next().map(|it| it.message));
            Ok(())
        },
    );
    fault.map_or(read.map(drop).map_err(|error| error.to_string()), |fault| {
        Err(format!("a server would reject the event: {fault}"))
    })
}
