//! The store's keys and meetings, and what it does about strangers and floods.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use gradlo_job::{Job, Seat, Secret, Terms};
use gradlo_pjrt::KeyValues;

fn join(index: usize, coordinator: &str, job: &str) -> gradlo_job::Result<&'static Job> {
    let seat = Seat {
        index,
        count: 2,
        coordinator: coordinator.into(),
        job: job.into(),
        source: "the test",
    };
    let patience = Duration::from_secs(60);
    Job::join(
        seat,
        &Secret::new("sixteen letters.."),
        Terms { deadline: patience, join_deadline: patience, end: |_| {} },
    )
}

fn pair() -> ([&'static Job; 2], String) {
    let at = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let jobs = std::thread::scope(|scope| {
        let at = &at;
        [0, 1].map(|index| scope.spawn(move || join(index, at, "7.0"))).map(|thread| thread.join())
    });
    (jobs.map(|job| job.unwrap().unwrap()), at)
}

#[test]
fn a_job_goes_on_whatever_strangers_and_latecomers_send() {
    let ([first, second], at) = pair();
    let idle: Vec<_> = (0..30).map(|_| TcpStream::connect(&at).unwrap()).collect();
    let (mut stranger, mut heard) = (TcpStream::connect(&at).unwrap(), Vec::new());
    assert!((0..1024).any(|_| stranger.write_all(&[0xff; 1 << 20]).is_err()), "it took a gigabyte");
    let _ = stranger.read_to_end(&mut heard);
    assert!(heard.iter().skip(40).all(|&byte| byte == 0), "it learned something");
    assert!(join(1, &at, "8.0").err().unwrap().contains("another secret"));
    assert!(join(1, &at, "7.0").err().unwrap().contains("GRADLO_PROCESS_COUNT=1"));

    assert_eq!(second.get(b"key\0", Duration::from_millis(10)), Ok(None));
    let waiting = std::thread::spawn(|| {
        (second.get(b"key\0", Duration::MAX), second.meet(&[0, 1], "here", &1))
    });
    first.put(b"key\0", b"\xff\0").unwrap();
    assert_eq!(first.meet(&[0, 1], "here", &0), Ok(vec![0, 1]));
    assert_eq!(waiting.join().unwrap(), (Ok(Some(b"\xff\0".to_vec())), Ok(vec![0, 1])));
    drop(idle);
}

#[test]
fn a_member_cannot_fill_the_memory_of_process_0() {
    let ([first, second], _) = pair();
    assert!(second.put(b"", &vec![0; 1 << 24]).unwrap_err().contains("takes 16777216 bytes"));
    let value = vec![0; 15 << 20];
    (0..20).for_each(|_| second.put(b"the same", &value).unwrap());
    let flood = (0..20).try_for_each(|key| second.put(&[key], &value)).unwrap_err();
    assert!(flood.contains("process 1") && flood.contains("has filled the store"), "{flood}");
    assert_eq!(first.meet(&[0, 1], "here", &()), Err(flood));
}
