//! Hands new TCP connections for one port to another listening socket, with a BPF `sk_lookup` program.
//!
//! The kernel runs it after NAT, so it covers clients outside, on the node, and behind the `kubernetes` Service alike,
//! and they keep their source addresses. It ends when its descriptor or that socket is closed, so it cannot outlive a
//! crash. The program is assembled here, because compiling it would need more than Rust and a C compiler.

#![allow(unsafe_code)]

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

// Numbers from the kernel's include/uapi/linux/bpf.h.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE: i32 = 2;
const PROGRAM_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const SOCKET_MAP: u32 = 15;
const PROGRAM_TYPE: u32 = 30;
const ATTACH_TYPE: u32 = 36;

/// A program that is loaded, and acts on no connection yet.
pub struct Redirect {
    map: OwnedFd,
    program: OwnedFd,
}

impl Redirect {
    /// Connections to 127.0.0.1 and ::1 are left alone: there the API server calls itself, and its health is checked.
    pub fn load(port: u16) -> io::Result<Self> {
        // SAFETY: these attributes hold no pointer, and the call returns a descriptor.
        let map = unsafe { OwnedFd::from_raw_fd(bpf(MAP_CREATE, &[pair(SOCKET_MAP, 4), pair(8, 1)])?) };
        let (code, licence) = (instructions(port, map.as_raw_fd()), c"Apache-2.0");
        let head = [pair(PROGRAM_TYPE, code.len() as u32), code.as_ptr() as u64, licence.as_ptr() as u64];
        let attributes = [&head[..], &[0; 5], &[pair(0, ATTACH_TYPE)]].concat();
        // SAFETY: the kernel only reads the code and the licence, which outlive the call. It returns a descriptor.
        let program = unsafe { OwnedFd::from_raw_fd(bpf(PROGRAM_LOAD, &attributes)?) };
        Ok(Self { map, program })
    }

    /// Sends connections in this network namespace to `listener` until the returned descriptors are closed. The
    /// copy of the socket is closed here, or it would go on listening after its server has exited.
    pub fn attach(self, listener: TcpStream) -> io::Result<[OwnedFd; 2]> {
        let (key, value) = (0u32, listener.as_raw_fd() as u64);
        let update = [pair(self.map.as_raw_fd() as u32, 0), &raw const key as u64, &raw const value as u64, 0];
        // SAFETY: the kernel only reads the key and the value, which have the map's sizes and outlive the call.
        unsafe { bpf(MAP_UPDATE, &update)? };
        let namespace = std::fs::File::open("/proc/self/ns/net")?;
        let link = [pair(self.program.as_raw_fd() as u32, namespace.as_raw_fd() as u32), pair(ATTACH_TYPE, 0)];
        // SAFETY: these attributes hold no pointer, and the call returns a descriptor.
        Ok([unsafe { OwnedFd::from_raw_fd(bpf(LINK_CREATE, &link)?) }, self.map])
    }
}

/// # Safety
/// Each pointer among the attributes must be valid for what the command does with it.
unsafe fn bpf(command: i32, attributes: &[u64]) -> io::Result<RawFd> {
    // SAFETY: the size is that of the slice, and the caller answers for its content.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}

/// Two adjacent 32-bit fields, on a little-endian machine.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

fn instructions(port: u16, map: RawFd) -> Vec<u64> {
    // Operation codes.
    const LOAD: u8 = 0x61;
    const LOAD_64: u8 = 0x18;
    const STORE: u8 = 0x62;
    const COPY: u8 = 0xbf;
    const SET: u8 = 0xb7;
    const ADD: u8 = 0x07;
    const OR: u8 = 0x4c;
    const XOR: u8 = 0xa4;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    const END_IF_EQUAL: u8 = 0x16;
    const END_UNLESS_EQUAL: u8 = 0x56;
    const END_IF_NULL: u8 = 0x15;
    // Offsets in `struct bpf_sk_lookup`.
    const LOCAL_IP4: i16 = 40;
    const LOCAL_IP6: i16 = 44;
    const LOCAL_PORT: i16 = 60;
    // The kernel's helper functions, and the verdict that lets a connection through.
    const MAP_LOOKUP: i32 = 1;
    const SOCKET_RELEASE: i32 = 86;
    const SOCKET_ASSIGN: i32 = 124;
    const PASS: i32 = 1;

    // Each row is an operation, a destination register, a source register, an offset and a constant.
    let rows: &[(u8, u8, u8, i16, i32)] = &[
        (COPY, 6, 1, 0, 0),
        (LOAD, 2, 6, LOCAL_PORT, 0),
        (END_UNLESS_EQUAL, 2, 0, 0, port.into()),
        (LOAD, 2, 6, LOCAL_IP4, 0),
        (END_IF_EQUAL, 2, 0, 0, i32::from_ne_bytes([127, 0, 0, 1])),
        // Register 2 ends up zero only for ::1.
        (LOAD, 2, 6, LOCAL_IP6 + 12, 0),
        (XOR, 2, 0, 0, 1i32.to_be()),
        (LOAD, 3, 6, LOCAL_IP6, 0),
        (OR, 2, 3, 0, 0),
        (LOAD, 3, 6, LOCAL_IP6 + 4, 0),
        (OR, 2, 3, 0, 0),
        (LOAD, 3, 6, LOCAL_IP6 + 8, 0),
        (OR, 2, 3, 0, 0),
        (END_IF_EQUAL, 2, 0, 0, 0),
        // Looks up key 0. The kernel takes a socket out of the map when it is closed.
        (STORE, 10, 0, -4, 0),
        (COPY, 2, 10, 0, 0),
        (ADD, 2, 0, 0, -4),
        (LOAD_64, 1, 1, 0, map),
        (0, 0, 0, 0, 0),
        (CALL, 0, 0, 0, MAP_LOOKUP),
        (END_IF_NULL, 0, 0, 0, 0),
        (COPY, 7, 0, 0, 0),
        (COPY, 1, 6, 0, 0),
        (COPY, 2, 7, 0, 0),
        (SET, 3, 0, 0, 0),
        (CALL, 0, 0, 0, SOCKET_ASSIGN),
        (COPY, 1, 7, 0, 0),
        (CALL, 0, 0, 0, SOCKET_RELEASE),
        // The end.
        (SET, 0, 0, 0, PASS),
        (EXIT, 0, 0, 0, 0),
    ];
    let encode = |(index, &(operation, destination, source, offset, constant)): (usize, &(u8, u8, u8, i16, i32))| {
        let jumps = [END_IF_EQUAL, END_UNLESS_EQUAL, END_IF_NULL].contains(&operation);
        let [low, high] = if jumps { (rows.len() - 3 - index) as i16 } else { offset }.to_le_bytes();
        pair(u32::from_le_bytes([operation, destination | source << 4, low, high]), constant as u32)
    };
    rows.iter().enumerate().map(encode).collect()
}
