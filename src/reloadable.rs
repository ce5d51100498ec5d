//! Builds the settings of `serve` that SIGHUP reloads: the tokens, and those of the alerts.

use std::net::SocketAddr;

use clicktally_app::Hidden;
use clicktally_serve::{Access, Reloadable, Token};

use crate::config::{Config, TokenConfig};
use crate::outcome::Error;

/// The longest name of a token.
const MAX_NAME_BYTES: usize = 200;

/// The settings that the reloadable ones depend on, and that stay as they were at the start.
pub(crate) struct Fixed {
    pub(crate) listen: SocketAddr,
    pub(crate) origins: Vec<String>,
    pub(crate) is_insecure: bool,
    pub(crate) kept: Vec<&'static str>,
}

impl Fixed {
    /// Returns the reloadable settings, and a text that is equal for two servers only if they admit the same callers.
    pub(crate) fn load(&self, config: &Config) -> Result<(Reloadable, String), Error> {
        let tokens: Vec<_> = config.tokens.iter().map(|it| self.token(it)).collect::<Result<_, _>>()?;
        let fingerprints = std::collections::BTreeSet::from_iter(tokens.iter().map(Token::fingerprint));
        let callers = format!("{fingerprints:?} {:?} {}", self.origins, self.is_insecure);
        let access = Access::new(self.listen, tokens, &self.origins, self.is_insecure)?;
        Ok((
            Reloadable { access, alerts: config.alerts.parse()?, webhook: config.alerts.webhook()? },
            callers,
        ))
    }

    fn token(&self, config: &TokenConfig) -> Result<Token, Error> {
        let secret = match (&config.token, &config.token_env) {
            (Some(secret), None) => secret.clone(),
            (None, Some(name)) => crate::units::env(name)?,
            _ => return Err(Error::Usage("each of [[tokens]] needs either token or token_env".into())),
        };
        let hideable = [&["user_id", "ip"], &self.kept[..]].concat();
        if let Some(field) = config.hide.iter().find(|field| !hideable.contains(&field.as_str())) {
            return Err(Error::Usage(format!(
                "[[tokens]] hide: {field:?} is none of {}",
                hideable.join(", ")
            )));
        }
        if config
            .name
            .as_ref()
            .is_some_and(|it| !(1..=MAX_NAME_BYTES).contains(&it.len()) || it.contains(char::is_control))
        {
            return Err(Error::Usage(format!(
                "[[tokens]] name: give 1 to {MAX_NAME_BYTES} bytes, without control characters"
            )));
        }
        Ok(Token::new(&secret, config.scopes.clone(), config.advertiser.clone())?
            .with(config.name.clone(), Hidden { names: config.hide.clone(), declared: self.kept.clone() }))
    }
}
