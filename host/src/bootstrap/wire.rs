//! The frames that follow the handshake: a 32-bit length, a tag, then little-endian fields.

use super::secret::Nonce;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

/// The most bytes in a card or a broadcast.
pub(super) const MAX_PAYLOAD: usize = 60 << 10;

/// The most bytes in a frame, which bounds what a connection can make its reader hold.
const MAX_FRAME: usize = 64 << 10;

/// The bytes are not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Garbled;

/// How a rank was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    /// Its connection closed with no goodbye: the process ended or was killed.
    Closed,
    /// Its heartbeats stopped: the process is frozen, or the network is cut.
    Silent,
    /// It sent something that makes no sense.
    Garbled,
    /// It never came to a new relay, so nothing shows whether it died or froze.
    Absent,
}

/// What a rank says of itself at the meeting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub size: u32,
    /// How much longer it will wait for the others.
    pub patience: Duration,
    /// How long it lets a rank be silent.
    pub silence: Duration,
    /// Where it would host the relay; only rank 0's is used.
    pub relay_port: u16,
    pub settings: Vec<(String, String)>,
    pub card: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// A rank's first frame at the meeting. Its form and that of `Refused` never change, so that
    /// any two versions can tell each other that they differ.
    Version {
        rank: u32,
        version: String,
    },
    /// The meeting failed, for this reason.
    Refused(String),
    Hello(Hello),
    /// The next rank's card.
    Card(Vec<u8>),
    /// Follows the last card.
    Start {
        nonce: Nonce,
        silence: Duration,
        relay: SocketAddr,
    },
    /// A rank's first frame to a relay.
    Attach {
        rank: u32,
    },
    Beat,
    Message {
        from: u32,
        bytes: Vec<u8>,
    },
    Left {
        rank: u32,
    },
    Lost {
        rank: u32,
        loss: Loss,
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

impl Frame {
    /// Appends the frame to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        let mut w = Writer(out);
        w.u32(0);
        match self {
            Self::Version { rank, version } => w.u8(1).u32(*rank).bytes(version.as_bytes()),
            Self::Refused(reason) => w.u8(2).bytes(reason.as_bytes()),
            Self::Hello(hello) => {
                w.u8(3).u32(hello.size).duration(hello.patience).duration(hello.silence);
                w.u16(hello.relay_port);
                w.u32(hello.settings.len() as u32);
                for (name, value) in &hello.settings {
                    w.bytes(name.as_bytes()).bytes(value.as_bytes());
                }
                w.bytes(&hello.card)
            }
            Self::Card(card) => w.u8(4).bytes(card),
            Self::Start { nonce, silence, relay } => {
                w.u8(5).array(nonce).duration(*silence).address(*relay)
            }
            Self::Attach { rank } => w.u8(6).u32(*rank),
            Self::Beat => w.u8(7),
            Self::Message { from, bytes } => w.u8(8).u32(*from).bytes(bytes),
            Self::Left { rank } => w.u8(9).u32(*rank),
            Self::Lost { rank, loss } => w.u8(10).u32(*rank).u8(*loss as u8),
            Self::Pause => w.u8(11),
            Self::Paused { relay_port } => w.u8(12).u16(*relay_port),
            Self::Moved { host, relay } => w.u8(13).u32(*host).address(*relay),
        };
        let length = (out.len() - start - 4) as u32;
        out[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }

    /// The first frame in `bytes` and its length, or `None` if it has not all arrived.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, Garbled> {
        let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_FRAME {
            return Err(Garbled);
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let frame = Reader::whole(body, Self::read).ok_or(Garbled)?;
        Ok(Some((frame, 4 + length)))
    }

    fn read(r: &mut Reader) -> Option<Self> {
        Some(match r.u8()? {
            1 => Self::Version { rank: r.u32()?, version: r.text()? },
            2 => Self::Refused(r.text()?),
            3 => Self::Hello(Hello {
                size: r.u32()?,
                patience: r.duration()?,
                silence: r.duration()?,
                relay_port: r.u16()?,
                settings: (0..r.u32()?).map(|_| r.text().zip(r.text())).collect::<Option<_>>()?,
                card: r.bytes()?.to_vec(),
            }),
            4 => Self::Card(r.bytes()?.to_vec()),
            5 => Self::Start { nonce: r.array()?, silence: r.duration()?, relay: r.address()? },
            6 => Self::Attach { rank: r.u32()? },
            7 => Self::Beat,
            8 => Self::Message { from: r.u32()?, bytes: r.bytes()?.to_vec() },
            9 => Self::Left { rank: r.u32()? },
            10 => Self::Lost {
                rank: r.u32()?,
                loss: *[Loss::Closed, Loss::Silent, Loss::Garbled, Loss::Absent]
                    .get(usize::from(r.u8()?))?,
            },
            11 => Self::Pause,
            12 => Self::Paused { relay_port: r.u16()? },
            13 => Self::Moved { host: r.u32()?, relay: r.address()? },
            _ => return None,
        })
    }
}

/// Appends fields to a buffer.
pub(crate) struct Writer<'a>(pub &'a mut Vec<u8>);

impl Writer<'_> {
    pub fn array<const N: usize>(&mut self, bytes: &[u8; N]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u8(&mut self, value: u8) -> &mut Self {
        self.array(&[value])
    }

    pub fn u16(&mut self, value: u16) -> &mut Self {
        self.array(&value.to_le_bytes())
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.array(&value.to_le_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.array(&value.to_le_bytes())
    }

    /// A length, then the bytes.
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.u32(bytes.len() as u32).0.extend_from_slice(bytes);
        self
    }

    fn duration(&mut self, duration: Duration) -> &mut Self {
        self.u64(duration.as_millis().try_into().unwrap_or(u64::MAX))
    }

    pub fn address(&mut self, address: SocketAddr) -> &mut Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        self.array(&ip.octets()).u16(address.port())
    }
}

/// Takes fields off the front of a buffer; `None` if they are not there.
pub(crate) struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// What `read` makes of `bytes`, provided that it uses them all.
    pub fn whole<T>(bytes: &'a [u8], read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut reader = Self(bytes);
        read(&mut reader).filter(|_| reader.0.is_empty())
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*array)
    }

    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()? as usize;
        self.0.split_off(..length)
    }

    pub fn text(&mut self) -> Option<String> {
        str::from_utf8(self.bytes()?).ok().map(str::to_owned)
    }

    fn duration(&mut self) -> Option<Duration> {
        self.u64().map(Duration::from_millis)
    }

    pub fn address(&mut self) -> Option<SocketAddr> {
        Some(SocketAddr::new(Ipv6Addr::from(self.array::<16>()?).to_canonical(), self.u16()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> Vec<Frame> {
        vec![
            Frame::Version { rank: 7, version: "1.2.3".into() },
            Frame::Refused("rank 2 joined twice".into()),
            Frame::Hello(Hello {
                size: 1024,
                patience: Duration::from_millis(1500),
                silence: Duration::from_secs(15),
                relay_port: 4000,
                settings: vec![("signals".into(), "64".into())],
                card: vec![1, 2, 3],
            }),
            Frame::Card(vec![]),
            Frame::Start {
                nonce: [9; 32],
                silence: Duration::ZERO,
                relay: "10.0.0.1:80".parse().unwrap(),
            },
            Frame::Attach { rank: 3 },
            Frame::Beat,
            Frame::Message { from: 1, bytes: vec![0xff; 300] },
            Frame::Left { rank: 0 },
            Frame::Lost { rank: 5, loss: Loss::Silent },
            Frame::Pause,
            Frame::Paused { relay_port: 1 },
            Frame::Moved { host: 2, relay: "[fd00::1]:65535".parse().unwrap() },
        ]
    }

    fn encoded(frame: &Frame) -> Vec<u8> {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        bytes
    }

    #[test]
    fn a_frame_decodes_once_it_has_all_arrived() {
        for frame in samples() {
            let bytes = encoded(&frame);
            assert!((0..bytes.len()).all(|cut| Frame::decode(&bytes[..cut]) == Ok(None)));
            assert_eq!(Frame::decode(&bytes), Ok(Some((frame, bytes.len()))));
        }
    }

    #[test]
    fn a_damaged_frame_is_refused_or_means_exactly_its_bytes() {
        for frame in samples() {
            let good = encoded(&frame);
            for bit in 0..good.len() * 8 {
                let mut bytes = good.clone();
                bytes[bit / 8] ^= 1 << (bit % 8);
                if let Ok(Some((other, length))) = Frame::decode(&bytes) {
                    assert_eq!(encoded(&other), bytes[..length]);
                }
            }
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_length_alone() {
        assert_eq!(Frame::decode(&(MAX_FRAME as u32).to_le_bytes()), Ok(None));
        assert_eq!(Frame::decode(&(MAX_FRAME as u32 + 1).to_le_bytes()), Err(Garbled));
    }

    #[test]
    fn the_frames_that_every_version_reads_keep_their_bytes() {
        let version = Frame::Version { rank: 2, version: "v".into() };
        assert_eq!(encoded(&version), b"\x0a\0\0\0\x01\x02\0\0\0\x01\0\0\0v");
        assert_eq!(encoded(&Frame::Refused("r".into())), b"\x06\0\0\0\x02\x01\0\0\0r");
    }
}
