package clock

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// maxSlew is what the kernel works off, at half a millisecond a second, well before the next poll.
const maxSlew = 250 * time.Millisecond

// System is the kernel's clock.
type System struct{}

// Now implements Clock.
func (System) Now() time.Time { return time.Now() }

// Adjust implements Clock. A small correction is gradual, so that time does not run backwards for it.
func (System) Adjust(by time.Duration, exact bool) (err error) {
	if exact && by.Abs() <= maxSlew {
		_, err = unix.Adjtimex(&unix.Timex{Modes: unix.ADJ_OFFSET_SINGLESHOT, Offset: by.Microseconds()})
	} else {
		to := unix.NsecToTimespec(time.Now().Add(by).UnixNano())
		err = unix.ClockSettime(unix.CLOCK_REALTIME, &to)
	}
	if err == nil && exact {
		// A clock that is marked as synchronised is copied to the battery's by the kernel.
		_, err = unix.Adjtimex(&unix.Timex{Modes: unix.ADJ_STATUS | unix.ADJ_MAXERROR, Maxerror: maxSlew.Microseconds()})
	}
	if err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	return nil
}
