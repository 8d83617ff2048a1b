//! Which proxy a request goes through, by the rules that curl and Python share.
//!
//! ureq's own reading of the environment takes any scheme's proxy for every request, and does not trim `NO_PROXY`.

use std::net::IpAddr;

use ureq::Proxy;
use ureq::http::Uri;

use crate::Result;
use crate::error::input;
use crate::files::variable;

/// The value of an environment variable under its lower-case name, or else its upper-case name.
fn first_set(name: &str) -> Option<String> {
    variable(name).or_else(|| variable(&name.to_uppercase()))
}

/// The proxy of the URL's scheme, or else `ALL_PROXY`, unless `NO_PROXY` names the host.
pub(super) fn for_url(url: &Uri) -> Result<Option<Proxy>> {
    if first_set("no_proxy").is_some_and(|hosts| is_listed(url, &hosts)) {
        return Ok(None);
    }
    for name in [format!("{}_proxy", url.scheme_str().unwrap_or_default()), "all_proxy".into()] {
        if let Some(address) = first_set(&name) {
            // The address may hold a password, so the error leaves it out.
            return Proxy::new(&address).map(Some).map_err(|_| input!("{} is not a proxy's URL", name.to_uppercase()));
        }
    }
    Ok(None)
}

/// Whether `NO_PROXY` lists a URL. An entry is `*`, a domain with its subdomains and an optional port, or a CIDR block.
fn is_listed(url: &Uri, entries: &str) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 });
    let matches = |entry: &str| {
        let domain = entry.trim_start_matches(['*', '.']).to_lowercase();
        let is_under = |name: &String| *name == domain || name.ends_with(&format!(".{domain}"));
        entry == "*" || [host.clone(), format!("{host}:{port}")].iter().any(is_under) || is_in_network(&host, entry)
    };
    entries.split([',', ' ']).filter(|entry| !entry.is_empty()).any(matches)
}

fn is_in_network(host: &str, network: &str) -> bool {
    // An address's IP version, and its bits left-aligned in a u128.
    let bits = |text: &str| match text.parse().ok()? {
        IpAddr::V4(address) => Some((4, u128::from(address.to_bits()) << 96)),
        IpAddr::V6(address) => Some((6, address.to_bits())),
    };
    let compare = || {
        let (base, length) = network.split_once('/')?;
        let ((version, address), (base_version, base)) = (bits(host)?, bits(base)?);
        Some(version == base_version && (address ^ base).leading_zeros() >= length.parse().ok()?)
    };
    compare().unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_names_domains_ports_and_networks() {
        let listed = |url: &str, entries: &str| is_listed(&url.parse().unwrap(), entries);
        for entries in ["*", "a, hub.example", "a hub.example", ".example", "*.example", "EXAMPLE", "hub.example:443"] {
            assert!(listed("https://hub.example/x", entries), "{entries}");
        }
        for entries in ["", ",", "ub.example", "hub.example:80", "cdn.hub.example", "10.0.0.0/8"] {
            assert!(!listed("https://hub.example/x", entries), "{entries}");
        }
        assert!(listed("http://10.1.2.3:8080", "10.0.0.0/8") && !listed("http://11.1.2.3", "10.0.0.0/8"));
        assert!(listed("http://[::1]:8080", "::1"));
    }
}
