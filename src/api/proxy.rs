//! Chooses a proxy from the environment, by the rules of Go's HTTP client, which kubectl and kubeadm use.

use std::net::{IpAddr, SocketAddr};

use http::Uri;
use ipnet::IpNet;

use crate::error::{Error, Result};

/// Returns the proxy for an HTTPS server, from `HTTPS_PROXY` and `NO_PROXY` or their lower-case forms.
pub fn from_environment(server: &Uri) -> Result<Option<Uri>> {
    let variable = |name: &str| {
        [name, &name.to_lowercase()].into_iter().find_map(|name| std::env::var(name).ok().filter(|set| !set.is_empty()))
    };
    match variable("HTTPS_PROXY").filter(|_| server.scheme_str() == Some("https")) {
        Some(proxy) if !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()) => {
            parse(&proxy).map(Some).map_err(|error| error.within("HTTPS_PROXY"))
        }
        _ => Ok(None),
    }
}

/// Parses a proxy's address. One with no scheme is an HTTP proxy. Errors do not quote it, since it may hold a password.
pub fn parse(address: &str) -> Result<Uri> {
    let url = if address.contains("://") { address.to_owned() } else { format!("http://{address}") };
    crate::redact::remember_text(&url);
    let is_supported = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
    url.parse().ok().filter(is_supported).ok_or_else(|| {
        Error::invalid("the proxy's address is not an http, https or socks5 URL").hint("correct it, or unset it")
    })
}

/// Whether the server is reached without the proxy: it is on loopback, or an entry of `no_proxy` matches it.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let (address, port) = (host.parse::<IpAddr>().ok(), server.port_u16().unwrap_or(443));
    let matches = |entry: &str| {
        if let Ok(network) = entry.parse::<IpNet>() {
            return address.is_some_and(|address| network.contains(&address));
        }
        if let Some(address) = address {
            return entry.parse() == Ok(address) || entry.parse() == Ok(SocketAddr::new(address, port));
        }
        let (domain, only_port) = entry.split_once(':').unwrap_or((entry, ""));
        let has_name = match domain.strip_prefix("*.").or(domain.strip_prefix('.')) {
            Some(parent) => host.ends_with(&format!(".{parent}")),
            None => host == domain || host.ends_with(&format!(".{domain}")),
        };
        !domain.is_empty() && has_name && (only_port.is_empty() || only_port == port.to_string())
    };
    host == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || no_proxy.to_lowercase().split(',').map(str::trim).any(|entry| entry == "*" || matches(entry))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// tests/cluster/test_leniency.py gives the same rows to kubectl.
    #[test]
    fn no_proxy_exempts_the_servers_that_it_does_for_kubectl() {
        let rows: Vec<(String, String, bool)> = crate::yaml::embedded(include_str!("../../testdata/no-proxy.yaml"));
        for (server, no_proxy, is_direct) in rows {
            let url = format!("https://{server}").parse().unwrap();
            assert_eq!(is_exempt(&url, &no_proxy), is_direct, "{server} with {no_proxy:?}");
        }
    }

    #[test]
    fn a_proxy_with_no_scheme_is_an_http_proxy() {
        assert_eq!(parse("proxy.example:3128").unwrap(), "http://proxy.example:3128/");
        assert!(!parse("ftp://me:s3cret@proxy").unwrap_err().cause.contains("s3cret"));
    }
}
