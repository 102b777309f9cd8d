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
    counted: Duration,
}

impl PollTimer {
    pub fn start() -> Self {
        Self { began: Instant::now(), poll_began: Instant::now(), counted: Duration::ZERO }
    }

    /// Sleeps until the next poll. After a slow poll it sleeps longer, which leaves the CPU to what is being awaited.
    pub async fn pause(&mut self, interval: Duration) {
        sleep(interval.max(self.poll_began.elapsed().min(MAX_PAUSE))).await;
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
    for (poll_millis, seconds) in [(0, 10), (100, 20), (1000, 40)] {
        let (mut timer, began) = (PollTimer::start(), Instant::now());
        while timer.elapsed() < Duration::from_secs(10) {
            sleep(Duration::from_millis(poll_millis)).await;
            timer.pause(Duration::from_millis(100)).await;
        }
        assert_eq!(began.elapsed().as_secs(), seconds);
    }
}
