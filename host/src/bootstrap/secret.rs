//! The job's secret, and the handshake in which both ends of a connection prove that they know it.
//!
//! The listener sends a greeting with a nonce. The caller answers with a nonce of its own and a
//! proof over both. Only then does the listener give its proof, so a stranger learns nothing from
//! which to guess the secret. These three messages are the same in every version of Outrigger.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use std::fmt;

pub(super) type Nonce = [u8; 32];
pub(super) type Proof = [u8; 32];
pub(super) type Greeting = [u8; MAGIC.len() + size_of::<Nonce>()];
pub(super) type Answer = [u8; size_of::<Nonce>() + size_of::<Proof>()];

pub(super) const MAGIC: [u8; 8] = *b"OUTRIGGR";

/// What the listener sends in place of its proof when the caller's is wrong.
pub(super) const DENIED: Proof = [0; 32];

pub(super) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// A key that only the ranks of one job hold.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Secret(pub [u8; 32]);

impl Secret {
    /// The key for a user's phrase. Two jobs that share a phrase still get different keys.
    pub fn from_phrase(phrase: &[u8], job: &str) -> Self {
        Self(mac(phrase, &[b"job", job.as_bytes()]).finalize().into_bytes().into())
    }

    /// A key for one purpose, which tells nothing about this one.
    pub fn derive(&self, purpose: &str, nonce: &Nonce) -> Self {
        Self(mac(&self.0, &[purpose.as_bytes(), nonce]).finalize().into_bytes().into())
    }

    /// The caller's answer to a greeting.
    pub fn answer(&self, greeting: &Greeting, nonce: &Nonce) -> Answer {
        let mut answer = [0; size_of::<Answer>()];
        let (own, proof) = answer.split_at_mut(nonce.len());
        own.copy_from_slice(nonce);
        proof.copy_from_slice(&mac(&self.0, &[b"caller", greeting, nonce]).finalize().into_bytes());
        answer
    }

    /// The listener's proof, if the caller's answer is right.
    pub fn countersign(&self, greeting: &Greeting, answer: &Answer) -> Option<Proof> {
        let (nonce, proof) = answer.split_at(size_of::<Nonce>());
        mac(&self.0, &[b"caller", greeting, nonce]).verify_slice(proof).ok()?;
        Some(mac(&self.0, &[b"listener", greeting, nonce]).finalize().into_bytes().into())
    }

    /// Whether the listener's proof is right.
    pub fn trusts(&self, greeting: &Greeting, nonce: &Nonce, proof: &Proof) -> bool {
        mac(&self.0, &[b"listener", greeting, nonce]).verify_slice(proof).is_ok()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

pub(super) fn greeting(nonce: &Nonce) -> Greeting {
    let mut greeting = [0; size_of::<Greeting>()];
    greeting[..MAGIC.len()].copy_from_slice(&MAGIC);
    greeting[MAGIC.len()..].copy_from_slice(nonce);
    greeting
}

fn mac(key: &[u8], parts: &[&[u8]]) -> Hmac<Sha256> {
    let mut mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    for part in parts {
        // With the lengths in, no two lists of parts give the same input.
        mac.update(&(part.len() as u64).to_le_bytes());
        mac.update(part);
    }
    mac
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_accept_only_the_same_secret_and_fresh_nonces() {
        let secret = Secret::from_phrase(b"phrase", "job 1");
        let (hello, nonce) = (greeting(&[1; 32]), [2; 32]);
        let answer = secret.answer(&hello, &nonce);
        let proof = secret.countersign(&hello, &answer).unwrap();
        assert!(secret.trusts(&hello, &nonce, &proof));

        for other in [Secret::from_phrase(b"phrasE", "job 1"), Secret::from_phrase(b"phrase", "2")]
        {
            assert_eq!(other.countersign(&hello, &answer), None);
            assert!(!other.trusts(&hello, &nonce, &proof));
        }
        assert_eq!(secret.countersign(&greeting(&[3; 32]), &answer), None, "a replayed answer");
        assert!(!secret.trusts(&hello, &[4; 32], &proof), "a replayed proof");
        assert!(!secret.trusts(&hello, &nonce, answer.last_chunk().unwrap()), "an echoed proof");
        assert!(!secret.trusts(&hello, &nonce, &DENIED));
    }
}
