//! `NCCL_SOCKET_IFNAME`, which chooses where a unique id listens.

use crate::error::{Failure, Result};
use outrigger::UniqueId;
use std::env;
use std::net::IpAddr;

const VARIABLE: &str = "NCCL_SOCKET_IFNAME";

pub fn new_id() -> Result<UniqueId> {
    let wanted = env::var(VARIABLE).unwrap_or_default();
    if wanted.trim().is_empty() {
        return Ok(UniqueId::new()?);
    }
    let all = if_addrs::get_if_addrs()
        .map_err(|error| Failure::system(format!("cannot list the network interfaces: {error}")))?;
    let usable = all.into_iter().filter(|it| it.is_oper_up() && !it.is_link_local());
    let usable: Vec<_> = usable.map(|it| (it.name, it.addr.ip())).collect();
    Ok(UniqueId::at(choose(&usable, &wanted)?)?)
}

/// `wanted` is a list of prefixes, or after `=` of whole names. A leading `^` excludes them.
fn choose(interfaces: &[(String, IpAddr)], wanted: &str) -> Result<IpAddr> {
    fn flag(text: &str, sign: char) -> (bool, &str) {
        text.strip_prefix(sign).map_or((false, text), |rest| (true, rest))
    }
    let (excludes, list) = flag(wanted.trim(), '^');
    let (is_exact, list) = flag(list, '=');
    let position = |name: &str| {
        let mut entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        entries.position(|entry| if is_exact { name == entry } else { name.starts_with(entry) })
    };
    let suitable = interfaces.iter().filter(|(name, _)| position(name).is_some() != excludes);
    let best = suitable.min_by_key(|(name, ip)| (position(name), ip.is_loopback(), ip.is_ipv6()));
    best.map(|(_, ip)| *ip).ok_or_else(|| {
        let names: Vec<_> = interfaces.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
        Failure::usage(format!(
            "{VARIABLE}={wanted:?} fits none of the interfaces that are up: {}",
            names.join(", ")
        ))
    })
}

/// Panics if reading `wanted` does, or if a list and its exclusion choose the same interface.
#[cfg(fuzzing)]
pub fn choose_by_anything(wanted: &str) {
    let all = [("lo".into(), [127, 0, 0, 1].into()), ("eth0".into(), [10, 0, 0, 1].into())];
    let list = wanted.trim().trim_start_matches('^').trim();
    if let (Ok(named), Ok(other)) = (choose(&all, list), choose(&all, &format!("^{list}"))) {
        assert!(named != other || list.starts_with('^'));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_nccl_reads_them() {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth10", "fd00::2"),
            ("eth10", "10.0.0.10"),
            ("eth1", "10.0.0.1"),
        ]
        .map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        for (wanted, index) in [
            ("lo", 0),
            ("eth1", 3),
            ("=eth1", 4),
            ("ib, eth,docker", 3),
            ("^docker", 3),
            ("^=docker0,eth10,eth", 4),
            ("^docker,eth,", 0),
        ] {
            assert_eq!(choose(&all, wanted).unwrap(), all[index].1, "{wanted}");
        }
        assert!(choose(&all, "=eth").unwrap_err().message.contains("eth1 (10.0.0.1)"));
    }
}
