//! Measures a wait in polls, so that its timeout stretches on a machine that is short of CPU.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// How much longer than its nominal time a wait can take.
const MAX_STRETCH: u32 = 4;
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// What slows our own polls also slows the kubelet and the components. So the time spent inside polls is not counted.
pub struct PollTimer {
    began: Instant,
    poll_began: Instant,
    last_poll_took: Duration,
    counted: Duration,
}

impl PollTimer {
    pub fn start() -> Self {
        Self {
            began: Instant::now(),
            poll_began: Instant::now(),
            last_poll_took: Duration::ZERO,
            counted: Duration::ZERO,
        }
    }

    /// Sleeps until the next poll. After two slow polls in a row it sleeps longer, which leaves the CPU to what is being
    /// awaited. One is no sign of a busy machine: a starting API server accepts a connection seconds before it answers.
    pub async fn pause(&mut self, interval: Duration) {
        let took = self.poll_began.elapsed();
        let both_took = took.min(std::mem::replace(&mut self.last_poll_took, took));
        sleep(interval.max(both_took.min(MAX_PAUSE))).await;
        self.counted += interval;
        self.poll_began = Instant::now();
    }

    pub fn elapsed(&self) -> Duration {
        self.counted.max(self.began.elapsed() / MAX_STRETCH)
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_wait_stretches_with_slow_polls_up_to_four_times() {
    // The last wait passes its 40 s during a poll, and ends with that poll.
    for (poll_millis, seconds) in [(0, 10), (100, 20), (1000, 41)] {
        let (mut timer, began) = (PollTimer::start(), Instant::now());
        while timer.elapsed() < Duration::from_secs(10) {
            sleep(Duration::from_millis(poll_millis)).await;
            timer.pause(Duration::from_millis(100)).await;
        }
        assert_eq!(began.elapsed().as_secs(), seconds);
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn only_slow_polls_in_a_row_lengthen_the_pause() {
    let mut timer = PollTimer::start();
    for (poll_millis, pause_millis) in
        [(5, 100), (1800, 100), (5, 100), (900, 100), (700, 700), (5000, 700), (5000, 2000)]
    {
        sleep(Duration::from_millis(poll_millis)).await;
        let began = Instant::now();
        timer.pause(Duration::from_millis(100)).await;
        assert_eq!(began.elapsed().as_millis(), pause_millis, "after a poll of {poll_millis} ms");
    }
}
