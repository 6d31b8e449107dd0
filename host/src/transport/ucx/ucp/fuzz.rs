//! Feeds any text to the readers of what UCX prints.

use super::config::{Chooser, Reach, Resource};
use super::endpoint::route_in;

/// Panics if a reader does, or if a job on one host would listen beyond loopback.
pub fn read_anything(text: &str) {
    assert!(route_in(text).is_none_or(|route| text.contains(&route.to_string())));
    let found: Vec<_> = text.lines().filter_map(Resource::parse).collect();
    for reach in [Reach::Host, Reach::Network(vec!["eth0".into()])] {
        let chooser = Chooser {
            version: (1, 17, 0),
            reach: &reach,
            is_set: &|_| false,
            nearest: &|ports| Some(ports.iter().copied().take(1).collect()),
        };
        let options = chooser.for_use(&found);
        let has_loopback = found.iter().any(|it| it.is_tcp() && it.device == "lo");
        if reach == Reach::Host && has_loopback {
            assert!(options.iter().any(|(name, _)| *name == "NET_DEVICES"));
        }
    }
}
