//! A stand-in for `dumbpipe listen-tcp`, which cannot be told to wait at a test's relay. Every other command runs stock dumbpipe.
//!
//! It is one file with no settings, so that it works in a guest, and as a daemon's confined process.

use std::{
    env,
    error::Error,
    fs::File,
    io::{self, Write},
    net::{SocketAddr, SocketAddrV4},
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::process::CommandExt,
    },
    process::Command,
    time::Duration,
};

use clap::Parser;
use dumbpipe::{ALPN, EndpointTicket, HANDSHAKE};
use iroh::{
    Endpoint, RelayMode, RelayUrl, SecretKey,
    endpoint::{Incoming, presets},
};
use tokio::{
    io::{copy_bidirectional, join},
    net::TcpStream,
};

/// Where tests/internal/rig/iroh.go runs the relay.
const RELAY: &str = "http://11.0.200.2:3340";
const STOCK: &[u8] = include_bytes!(env!("STOCK_DUMBPIPE"));

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// The flags of `listen-tcp` that Berth uses.
#[derive(Parser)]
struct Listener {
    #[arg(long)]
    host: SocketAddr,
    #[arg(long)]
    ipv4_addr: SocketAddrV4,
}

fn main() -> Outcome {
    match env::args().nth(1).as_deref() {
        Some("listen-tcp") => listen(Listener::parse_from(env::args().skip(1))),
        _ => become_stock(),
    }
}

/// Runs dumbpipe from memory, since a confined process may execute nothing that it writes.
fn become_stock() -> Outcome {
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"dumbpipe".as_ptr(), libc::MFD_CLOEXEC) };
    if fd < 0 {
        return Err(io::Error::last_os_error().into());
    }
    // SAFETY: nothing else has the descriptor.
    let mut program = unsafe { File::from_raw_fd(fd) };
    program.write_all(STOCK)?;
    let path = format!("/proc/self/fd/{}", program.as_raw_fd());
    Err(Command::new(path)
        .arg0("dumbpipe")
        .args(env::args_os().skip(1))
        .exec()
        .into())
}

#[tokio::main]
async fn listen(listener: Listener) -> Outcome {
    let key = match env::var("IROH_SECRET") {
        Ok(hex) => hex.parse()?,
        Err(_) => SecretKey::generate(),
    };
    let relay = RelayMode::Custom(RELAY.parse::<RelayUrl>()?.into());
    let endpoint = Endpoint::builder(presets::Minimal)
        .relay_mode(relay)
        .secret_key(key)
        .alpns(vec![ALPN.to_vec()])
        .bind_addr(listener.ipv4_addr)?
        .bind()
        .await?;

    // The wait and the lines are dumbpipe's, since Berth reads them.
    if tokio::time::timeout(Duration::from_secs(5), endpoint.online())
        .await
        .is_err()
    {
        eprintln!("Warning: Failed to connect to the home relay");
    }
    let ticket = EndpointTicket::new(endpoint.addr());
    eprintln!("To connect, use e.g.:");
    eprintln!("dumbpipe connect-tcp {ticket}");

    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(async move {
            if let Err(cause) = forward(incoming, listener.host).await {
                println!("a connection ended: {cause}");
            }
        });
    }
    Ok(())
}

async fn forward(incoming: Incoming, to: SocketAddr) -> Outcome {
    let connection = incoming.await?;
    let (send, mut receive) = connection.accept_bi().await?;
    let mut greeting = [0; HANDSHAKE.len()];
    receive.read_exact(&mut greeting).await?;
    if greeting != HANDSHAKE {
        return Err("the dialler did not say hello".into());
    }
    copy_bidirectional(&mut join(receive, send), &mut TcpStream::connect(to).await?).await?;
    Ok(())
}
