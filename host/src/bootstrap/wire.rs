//! The frames that follow the handshake: a little-endian 32-bit length, a tag, then the body.

use super::codec;
use super::secret::Nonce;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::time::Duration;

/// The most bytes in a rank's peer info, or in a broadcast.
pub(super) const MAX_PAYLOAD: usize = 60 << 10;

/// The most bytes in a frame, which bounds what a connection can make its reader hold.
const MAX_FRAME: usize = 64 << 10;

/// Tags. Every version lays out `Version` and `Refused` alike; all other frames are `postcard`.
const POSTCARD: u8 = 0;
const VERSION: u8 = 1;
const REFUSED: u8 = 2;

/// The bytes are not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Garbled;

/// How a rank was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum LossCause {
    /// Its connection closed before it had left: the process ended or was killed.
    Closed,
    /// Its heartbeats stopped: the process is frozen, or the network is cut.
    Silent,
    /// It sent something that makes no sense.
    Garbled,
    /// It never came to a new relay, so nothing shows whether it died or froze.
    Absent,
}

/// What a rank tells the bootstrap root about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Hello {
    pub size: u32,
    pub join_timeout: Duration,
    /// How much of that is left.
    pub time_left: Duration,
    /// How long it lets a rank be silent.
    pub heartbeat_timeout: Duration,
    /// Where it would host the relay; only rank 0's is used.
    pub relay_port: u16,
    pub settings: Vec<(String, String)>,
    #[serde(with = "serde_bytes")]
    pub peer_info: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ControlFrame {
    /// A rank's first frame to the root. Its form and that of `Refused` never change, so that
    /// any two versions can tell each other that they differ.
    Version {
        rank: u32,
        version: String,
    },
    /// The job cannot start, for this reason.
    Refused(String),
    /// The answer to `Version`. Until it comes, a rank sends nothing that another version could
    /// misread.
    Accepted,
    Hello(Hello),
    /// The next rank's peer info.
    Peer(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Follows the last `Peer`.
    Start {
        nonce: Nonce,
        heartbeat_timeout: Duration,
        relay: SocketAddr,
        /// Some rank did not come over loopback. One that did has no other way to know.
        has_remote_ranks: bool,
    },
    /// A rank's first frame to a relay.
    Attach {
        rank: u32,
    },
    Heartbeat,
    Message {
        from: u32,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Left {
        rank: u32,
    },
    Lost {
        rank: u32,
        loss: LossCause,
    },
    /// The relay is about to move: send nothing more but heartbeats.
    Pause,
    /// The answer to `Pause`, with the port at which this rank could host the relay.
    Paused {
        relay_port: u16,
    },
    /// The old relay's last frame.
    Moved {
        host: u32,
        relay: SocketAddr,
    },
}

impl ControlFrame {
    /// Appends the frame to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let text = |text: &str| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
        let (tag, body) = match self {
            Self::Version { rank, version } => {
                (VERSION, [&rank.to_le_bytes()[..], &text(version)].concat())
            }
            Self::Refused(reason) => (REFUSED, text(reason)),
            frame => (POSTCARD, codec::encode(frame)),
        };
        out.extend((1 + body.len() as u32).to_le_bytes());
        out.push(tag);
        out.extend(body);
    }

    /// The first frame in `bytes` and its length, or `None` if it has not all arrived.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, Garbled> {
        let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_FRAME {
            return Err(Garbled);
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let frame = Self::read(body).ok_or(Garbled)?;
        Ok(Some((frame, 4 + length)))
    }

    fn read(frame: &[u8]) -> Option<Self> {
        fn text(bytes: &[u8]) -> Option<String> {
            let (length, text) = bytes.split_first_chunk()?;
            let whole = u32::from_le_bytes(*length) as usize == text.len();
            str::from_utf8(text).ok().filter(|_| whole).map(str::to_owned)
        }
        match frame.split_first()? {
            (&VERSION, body) => {
                let (rank, version) = body.split_first_chunk()?;
                Some(Self::Version { rank: u32::from_le_bytes(*rank), version: text(version)? })
            }
            (&REFUSED, body) => text(body).map(Self::Refused),
            (&POSTCARD, body) => codec::decode(body),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> Vec<ControlFrame> {
        vec![
            ControlFrame::Version { rank: 7, version: "1.2.3".into() },
            ControlFrame::Refused("rank 2 joined twice".into()),
            ControlFrame::Hello(Hello {
                size: 1024,
                join_timeout: Duration::from_secs(2),
                time_left: Duration::from_millis(1500),
                heartbeat_timeout: Duration::from_secs(15),
                relay_port: 4000,
                settings: vec![("signals".into(), "64".into())],
                peer_info: vec![1, 2, 3],
            }),
            ControlFrame::Accepted,
            ControlFrame::Peer(vec![]),
            ControlFrame::Start {
                nonce: [9; 32],
                heartbeat_timeout: Duration::ZERO,
                relay: "10.0.0.1:80".parse().unwrap(),
                has_remote_ranks: true,
            },
            ControlFrame::Attach { rank: 3 },
            ControlFrame::Heartbeat,
            ControlFrame::Message { from: 1, bytes: vec![0xff; 300] },
            ControlFrame::Left { rank: 0 },
            ControlFrame::Lost { rank: 5, loss: LossCause::Silent },
            ControlFrame::Pause,
            ControlFrame::Paused { relay_port: 1 },
            ControlFrame::Moved { host: 2, relay: "[fd00::1]:65535".parse().unwrap() },
        ]
    }

    fn encoded(frame: &ControlFrame) -> Vec<u8> {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        bytes
    }

    #[test]
    fn a_frame_decodes_once_it_has_all_arrived() {
        for frame in samples() {
            let bytes = encoded(&frame);
            assert!((0..bytes.len()).all(|cut| ControlFrame::decode(&bytes[..cut]) == Ok(None)));
            assert_eq!(ControlFrame::decode(&bytes), Ok(Some((frame, bytes.len()))));
        }
    }

    #[test]
    fn a_damaged_frame_is_refused_or_means_something_else() {
        for frame in samples() {
            let good = encoded(&frame);
            for bit in 0..good.len() * 8 {
                let mut bytes = good.clone();
                bytes[bit / 8] ^= 1 << (bit % 8);
                if let Ok(Some((other, _))) = ControlFrame::decode(&bytes) {
                    assert_ne!(other, frame, "bit {bit} is ignored");
                }
            }
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_length_alone() {
        assert_eq!(ControlFrame::decode(&(MAX_FRAME as u32).to_le_bytes()), Ok(None));
        assert_eq!(ControlFrame::decode(&(MAX_FRAME as u32 + 1).to_le_bytes()), Err(Garbled));
    }

    #[test]
    fn a_count_beyond_the_frame_is_refused() {
        let mut bytes = encoded(&ControlFrame::Peer(vec![0; 8]));
        let count = bytes.len() - 9;
        bytes[count..].copy_from_slice(b"\xff\xff\xff\xff\xff\xff\xff\xff\x7f");
        assert_eq!(ControlFrame::decode(&bytes), Err(Garbled));
    }

    #[test]
    fn the_frames_that_every_version_reads_keep_their_bytes() {
        let version = ControlFrame::Version { rank: 2, version: "v".into() };
        assert_eq!(encoded(&version), b"\x0a\0\0\0\x01\x02\0\0\0\x01\0\0\0v");
        assert_eq!(encoded(&ControlFrame::Refused("r".into())), b"\x06\0\0\0\x02\x01\0\0\0r");
    }
}
