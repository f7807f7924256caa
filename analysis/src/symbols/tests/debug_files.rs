//! Separate debug files, on disk and from a debuginfod server.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use super::{FRAMES, Workshop};
use crate::symbols::Debuginfod;
use crate::symbols::debug_files::hex;
use crate::symbols::elf::Elf;

/// Makes `stripped`, `program.debug`, and `wrong.debug` from another build.
/// Returns the address of `inlines` and the build id.
fn split(workshop: &Workshop, flags: &str) -> (u64, String) {
    workshop.shapes(&format!("cc -O1 -g {flags}"));
    workshop.run("objcopy --only-keep-debug program wrong.debug");
    let binary = workshop.shapes(&format!("cc -O2 -g {flags}"));
    workshop.run("objcopy --only-keep-debug program program.debug; strip program -o stripped");
    (binary.address("inlines"), hex(Elf::parse(&binary.bytes).build_id().unwrap_or_default()))
}

#[test]
fn follows_a_debug_link_only_to_the_right_file() {
    for flags in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let workshop = Workshop::new();
        let (inlines, _) = split(&workshop, flags);
        workshop.run("objcopy --add-gnu-debuglink=program.debug stripped");
        let frames = || workshop.open("stripped").deepest_frames(inlines);
        assert_eq!(frames(), FRAMES);
        workshop.run("mkdir .debug; mv program.debug .debug");
        assert_eq!(frames(), FRAMES);
        workshop.run("mv wrong.debug .debug/program.debug; mkfifo program.debug");
        assert_eq!(frames(), [""; 0]);
    }
}

#[test]
fn finds_a_file_by_build_id_under_symfs() {
    let workshop = Workshop::new();
    let (inlines, id) = split(&workshop, "-Wl,--build-id");
    let folder = format!("root/usr/lib/debug/.build-id/{}", &id[..2]);
    workshop.run(&format!("mkdir -p {folder}; mv program.debug {folder}/{}.debug", &id[2..]));
    let mut stripped = workshop.open("stripped");
    assert_eq!(stripped.deepest_frames(inlines), [""; 0]);
    stripped.finder.options.symfs = Some(workshop.path("root"));
    assert_eq!(stripped.deepest_frames(inlines), FRAMES);
}

#[test]
#[ignore = "needs xz"]
fn reads_the_symbols_that_fedora_embeds() {
    let workshop = Workshop::new();
    let (inlines, _) = split(&workshop, "");
    let name = |file: &str| workshop.open(file).image().name(inlines).symbol;
    workshop.run(
        "strip --strip-debug program.debug; xz program.debug; head -c 200 program.debug.xz > cut.xz
         objcopy --add-section .gnu_debugdata=program.debug.xz stripped embeds
         objcopy --add-section .gnu_debugdata=cut.xz stripped damaged",
    );
    assert_eq!([name("stripped"), name("embeds"), name("damaged")], ["", "inlines", ""]);
}

/// Serves one answer to every request on loopback. Returns its URL and the requests it gets.
fn serve(status: u32, body: Vec<u8>) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            sender.send(head[0].clone()).unwrap();
            write!(stream, "HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
            stream.write_all(&body).unwrap();
        }
    });
    (url, requests)
}

#[test]
#[ignore = "needs curl"]
fn asks_debuginfod_servers_once() {
    let workshop = Workshop::new();
    let (inlines, id) = split(&workshop, "-Wl,--build-id");
    let ask = |urls: &str, cache: &str| {
        let mut stripped = workshop.open("stripped");
        stripped.finder.options.debuginfod = Some(Debuginfod::new(urls, workshop.path(cache), 10));
        let frames = stripped.deepest_frames(inlines);
        (frames, Vec::from_iter(stripped.finder.warnings.lock().clone()).concat())
    };
    let (right, right_requests) = serve(200, workshop.open("program.debug").bytes);
    let (wrong, _wrong_requests) = serve(200, workshop.open("wrong.debug").bytes);
    let (empty, empty_requests) = serve(404, Vec::new());
    let (broken, _broken_requests) = serve(500, Vec::new());

    for _ in 0..2 {
        assert_eq!(ask(&empty, "misses"), (Vec::new(), String::new()));
    }
    assert_eq!(empty_requests.try_iter().count(), 1);
    assert!(ask(&wrong, "hits").1.contains("wrong file"));
    assert!(ask(&broken, "hits").1.contains("500"));
    for _ in 0..2 {
        assert_eq!(ask(&format!("{empty} {broken} {wrong} {right}/"), "hits").0, FRAMES);
    }
    let requests: Vec<_> = right_requests.try_iter().collect();
    assert_eq!(requests, [format!("GET /buildid/{id}/debuginfo HTTP/1.1")]);
}
