//! The built-in backend. A connection's first byte selects HTTPS, HTTP or an echo.

use std::{
    fs,
    io::{self, BufRead as _, BufReader, Read, Write},
    net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _},
};
use socket2::SockRef;

/// Small, so that a test can fill the accept queue.
const BACKLOG: i32 = 128;
const TLS_HANDSHAKE: u8 = 0x16;

pub(crate) fn run(name: &str, port: u16, sandbox: &Path) {
    let certificate =
        CertificateDer::from_pem_file(sandbox.join("pki/apiserver.crt")).expect("no certificate");
    let key = PrivateKeyDer::from_pem_file(sandbox.join("pki/apiserver.key")).expect("no key");
    #[expect(deprecated, reason = "ring, as in the agent")]
    let builder = ServerConfig::builder();
    let tls = Arc::new(
        builder.with_no_client_auth().with_single_cert(vec![certificate], key).expect("bad key"),
    );
    let readyz = sandbox.join(format!("{name}.readyz"));
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).expect("cannot listen");
    SockRef::from(&listener).listen(BACKLOG).expect("cannot set the backlog");
    println!("listening");

    let serve = |stream: TcpStream| {
        stream.set_nodelay(true)?;
        // As in an apiserver. The host's settings say how soon.
        SockRef::from(&stream).set_keepalive(true)?;
        let mut first = [0];
        stream.peek(&mut first)?;
        match first {
            [b'E'] => echo(&stream, name),
            [TLS_HANDSHAKE] => {
                let session = ServerConnection::new(tls.clone()).map_err(io::Error::other)?;
                http(StreamOwned::new(session, stream), name, &readyz)
            }
            _ => http(stream, name, &readyz),
        }
    };
    thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            // A client may leave in any way it likes.
            scope.spawn(|| drop(serve(stream)));
        }
    });
}

/// Greets with 64 bytes that say who we are and whom we see, and then returns all that comes.
fn echo(mut stream: &TcpStream, name: &str) -> io::Result<()> {
    stream.read_exact(&mut [0])?;
    let peer = stream.peer_addr()?;
    let greeting = format!("{name} {}", SocketAddr::new(peer.ip().to_canonical(), peer.port()));
    stream.write_all(format!("{greeting:64}").as_bytes())?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            length => stream.write_all(&buffer[..length])?,
        }
    }
}

/// Logs each request, and answers it with our name. `/readyz` takes its status from a file, if that exists, and
/// a delay in milliseconds from what follows it there.
fn http(stream: impl Read + Write, name: &str, readyz: &Path) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut request = String::new();
        while !request.ends_with("\r\n\r\n") {
            if stream.read_line(&mut request)? == 0 {
                return Ok(());
            }
        }
        println!("{}", request.lines().next().unwrap_or_default());
        let status =
            request.starts_with("GET /readyz ").then(|| fs::read_to_string(readyz).ok()).flatten();
        let mut words = status.as_deref().unwrap_or_default().split_whitespace();
        let (status, length) = (words.next().unwrap_or("200"), name.len() + 1);
        thread::sleep(Duration::from_millis(
            words.next().and_then(|delay| delay.parse().ok()).unwrap_or(0),
        ));
        stream.get_mut().write_all(
            format!("HTTP/1.1 {status} \r\nContent-Length: {length}\r\n\r\n{name}\n").as_bytes(),
        )?;
        if request.contains(" HTTP/1.0\r\n") {
            return Ok(());
        }
    }
}
