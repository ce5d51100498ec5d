//! Serves the dashboard's static files, embedded unchanged from `dashboard/`. They hold no data, so they need no token.

use warp::http::HeaderValue;
use warp::http::header::{CONTENT_SECURITY_POLICY, REFERRER_POLICY};
use warp::reply::Response;

use crate::http::response;

/// The Content Security Policy. It forbids inline code and resources from other origins, and requires Trusted Types so
/// that no script can turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// The name and the text of each file, which the build script lists.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/dashboard.rs"));

/// Returns the dashboard's file at the URL path `path`, if there is one.
pub(crate) fn file(path: &str) -> Option<Response> {
    let name = if path == "/" { "index.html" } else { path.strip_prefix("/dashboard/")? };
    let (_, text) = FILES.iter().find(|(other, _)| *other == name)?;
    let content_type = match name.rsplit('.').next()? {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    let mut response = response(content_type, text.as_bytes().to_vec());
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    response.headers_mut().insert(REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    Some(response)
}
