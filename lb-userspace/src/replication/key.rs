//! The secret that peers share, and the TLS that proves it.
//!
//! Every node derives the same Ed25519 key pair from the secret, and accepts only that public key
//! (RFC 7250). So TLS 1.3 encrypts, authenticates both ends and defeats replay, with no certificate.

use std::{fs::File, io::Read as _, path::Path, sync::Arc};

use anyhow::{Context as _, Result};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ring::{
    hmac,
    rand::{self, SystemRandom},
};
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{
        CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
    },
    server::{
        AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{commands, message::PROTOCOLS};
use crate::{error, https};

/// Whoever reaches the port can test guesses offline.
const SHORTEST: usize = 16;
const LONGEST: u64 = 4096;
/// What precedes an Ed25519 seed in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// The seed of the key pair.
#[derive(Clone, PartialEq)]
pub(crate) struct Key(Vec<u8>);

impl Key {
    /// The text of a new key file.
    pub(crate) fn new_secret() -> Result<String> {
        let random = rand::generate::<[u8; 32]>(&SystemRandom::new());
        Ok(BASE64_STANDARD.encode(random.ok().context("cannot make a key")?.expose()))
    }

    /// Spaces and line ends around the secret do not count, nor does a byte order mark.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(LONGEST).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the peer key {}", path.display()))?;
        let secret = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        if secret.len() < SHORTEST {
            return Err(error::with_help(
                format!("the peer key {} has fewer than {SHORTEST} bytes", path.display()),
                "make one with `openssl rand -base64 32`, and copy it to every node",
            ));
        }
        let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"apilb peer key"), secret);
        Ok(Self(seed.as_ref().to_vec()))
    }

    /// The connector asks for one of `protocols`, and the acceptor speaks any of ours.
    pub(super) fn tls(&self, protocols: &[&[u8]]) -> Result<(TlsConnector, TlsAcceptor)> {
        let provider = https::provider();
        let private = PrivatePkcs8KeyDer::from([&PKCS8_PREFIX[..], &self.0].concat());
        let private = provider.key_provider.load_private_key(private.into())?;
        let public = private.public_key().context("the key has no public half")?.into_owned();
        let own = Arc::new(CertifiedKey::new(vec![public.to_vec().into()], private));
        let same = Arc::new(SameKey(public, provider.signature_verification_algorithms));

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(same.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                own.clone(),
            )));
        (client.alpn_protocols, client.resumption) =
            (protocols.iter().map(|it| it.to_vec()).collect(), Resumption::disabled());
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(same)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
        server.alpn_protocols =
            PROTOCOLS.into_iter().chain([commands::PROTOCOL]).map(<[u8]>::to_vec).collect();
        (server.session_storage, server.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        Ok((Arc::new(client).into(), Arc::new(server).into()))
    }
}

#[derive(Debug)]
struct SameKey(SubjectPublicKeyInfoDer<'static>, WebPkiSupportedAlgorithms);

impl SameKey {
    fn check(&self, shown: &CertificateDer) -> Result<(), Error> {
        if shown[..] == self.0[..] {
            Ok(())
        } else {
            Err(Error::General("it has another key".to_owned()))
        }
    }
}

/// What the verifiers of both sides have in common.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("it speaks TLS 1.2".to_owned()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            crypto::verify_tls13_signature_with_raw_key(message, &self.0, signature, &self.1)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(text: &str) -> Result<Key> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Key::read(file.path())
    }

    #[test]
    fn an_editor_does_not_change_the_key() {
        assert!(key("0123456789abcdef").unwrap() == key("\u{feff} 0123456789abcdef\r\n").unwrap());
        assert!(key("short\n").err().unwrap().to_string().contains("fewer than 16 bytes"));
    }

    /// An honest client would give up first, so this one accepts the server whatever its key.
    #[tokio::test]
    async fn the_server_checks_the_clients_key_too() {
        let (right, wrong) = (key("0123456789abcdef").unwrap(), key("0123456789abcdeg").unwrap());
        let (connector, acceptor) = right.tls(&PROTOCOLS).unwrap();
        for (identity, is_accepted) in [(&right, true), (&wrong, false)] {
            let mut config = ClientConfig::clone(connector.config());
            config.client_auth_cert_resolver =
                identity.tls(&PROTOCOLS).unwrap().0.config().client_auth_cert_resolver.clone();
            let (near, far) = tokio::io::duplex(1 << 16);
            let connecting = TlsConnector::from(Arc::new(config))
                .connect(ServerName::try_from("peer").unwrap(), near);
            let (_client, accepted) = tokio::join!(connecting, acceptor.accept(far));
            assert_eq!(accepted.is_ok(), is_accepted);
        }
    }
}
