//! A network that a test can break, between a store and its server.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Works,
    /// Cuts the connection in place of the next reply, and then works.
    LosesOneReply,
    /// Carries nothing, and closes nothing.
    Swallows,
    /// Works until a request holds this text, and swallows from that request on.
    SwallowsFrom(&'static str),
}

pub struct Proxy {
    pub url: String,
    pub port: u16,
    network: Arc<Mutex<Network>>,
    upstream: Arc<Mutex<String>>,
}

impl Proxy {
    pub fn to(url: &str) -> Self {
        let upstream =
            url.split(['/', '@']).find(|part| part.starts_with("127.")).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let own = listener.local_addr().unwrap();
        let url = url.replace(&upstream, &own.to_string());
        let network = Arc::new(Mutex::new(Network::Works));
        let upstream = Arc::new(Mutex::new(upstream));
        let (shared, address) = (network.clone(), upstream.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&*address.lock()) else { continue };
                let _ = (client.set_nodelay(true), server.set_nodelay(true));
                for (from, to, is_reply) in [(&client, &server, false), (&server, &client, true)] {
                    let (from, to, network) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), shared.clone());
                    thread::spawn(move || carry(from, to, is_reply, &network));
                }
            }
        });
        Self { url, port: own.port(), network, upstream }
    }

    /// Leads new connections to another port, as a name that is moved after a failover does.
    pub fn redirect(&self, port: u16) {
        *self.upstream.lock() = format!("127.0.0.1:{port}");
    }

    pub fn set(&self, network: Network) {
        *self.network.lock() = network;
    }

    pub fn works(&self) -> bool {
        *self.network.lock() == Network::Works
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_reply: bool, network: &Mutex<Network>) {
    let mut buffer = [0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let state = *network.lock();
        match state {
            Network::Swallows => {}
            Network::SwallowsFrom(text)
                if String::from_utf8_lossy(&buffer[..length]).contains(text) =>
            {
                *network.lock() = Network::Swallows;
            }
            Network::LosesOneReply if is_reply => {
                *network.lock() = Network::Works;
                break;
            }
            _ => drop(to.write_all(&buffer[..length])),
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}
