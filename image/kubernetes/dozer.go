//go:build linux

package main

import (
	"net/http"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/berth/berth/components/kube/hosting"
)

const (
	// dozeAfter is how long no client must have asked for anything.
	dozeAfter = 20 * time.Second
	// dozeSlack is how late a timer may fire meanwhile.
	dozeSlack = 200 * time.Millisecond
	// usualSlack is ten times Linux's default, at which Go's monitor thread wakes often enough to slow each request by an eighth.
	usualSlack = 500 * time.Microsecond
)

// A dozer saves most of the CPU time of a cluster that nobody uses. That goes into waking threads for hundreds of timers, so the
// dozer has one thread serve them in batches. The first request of a client ends that.
type dozer struct {
	// threads is how many run Go code while the cluster is in use.
	threads int

	mu     sync.Mutex
	dozing bool
	quiet  *time.Timer
}

func newDozer() *dozer {
	d := &dozer{threads: runtime.GOMAXPROCS(0)}
	d.quiet = time.AfterFunc(dozeAfter, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.dozing = true
		runtime.GOMAXPROCS(1)
		setTimerSlack(dozeSlack)
	})
	return d
}

// watch notices the requests of all but the cluster's own members and the daemon.
func (d *dozer) watch(next authenticator.Request) authenticator.Request {
	return authenticator.RequestFunc(func(r *http.Request) (*authenticator.Response, bool, error) {
		response, known, err := next.AuthenticateRequest(r)
		if known {
			switch response.User.GetName() {
			case user.APIServerUser, user.KubeControllerManager, user.KubeScheduler, hosting.DaemonUser:
			default:
				d.rouse()
			}
		}
		return response, known, err
	})
}

func (d *dozer) rouse() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.quiet.Reset(dozeAfter)
	if d.dozing {
		d.dozing = false
		setTimerSlack(usualSlack)
		runtime.GOMAXPROCS(d.threads)
	}
}

func setTimerSlack(slack time.Duration) {
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(slack), 0) // without it, idling only costs more
}
