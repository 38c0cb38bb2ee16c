//go:build linux

package boot

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/init/internal/console"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/sshd"
)

// A topic has at most one problem. An earlier topic's can be the cause of a later one's.
type topic int

const (
	topicData topic = iota
	topicStart
	topicSeed
	topicRestore
	topicLogin
	topicRecovery
	topicMirror
	topicMirrorSystem
	topics
)

// lowSpace is about what PostgreSQL needs to go on writing its log.
const lowSpace = 256 << 20

// facts are what the steps of the boot have found. Their slices are replaced, never changed.
type facts struct {
	version, hostname string
	// state is the present step, and stopping replaces it on the way down.
	state, stopping string
	problems        [topics]string
	seed            string
	warnings        []string
	ntpOff          bool
	// update is the state of a trial, or the outcome of the last.
	update string
	// restart is the last that nobody asked for.
	restart string
	// dataDevice is empty while there is no data partition.
	dataDevice string
	// mirror names the disks of one.
	mirror      string
	fingerprint string
	keys        int
	daemon      daemonFacts
}

type daemonFacts struct {
	answers  bool
	problems []string
	clusters []console.Cluster
	bidders  []string
}

// A board shares the facts between goroutines.
type board struct {
	mu    sync.Mutex
	facts facts
}

func (b *board) read() facts {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.facts
}

func (b *board) update(change func(*facts)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change(&b.facts)
}

func (b *board) setState(state string) { b.update(func(f *facts) { f.state = state }) }

// view gathers what the console shows.
func (m *machine) view() console.View {
	f, network := m.board.read(), m.net.Status()
	v := console.View{
		Hostname: f.hostname, Version: f.version, State: f.state,
		Login: "not possible until a seed gives ssh_authorized_keys", Fingerprint: f.fingerprint,
		Now: time.Now(), TimeSource: "not set by a time server yet",
		Seed: f.seed, Update: f.update, Restart: f.restart, Clusters: f.daemon.clusters, Bidders: f.daemon.bidders, Warnings: f.warnings,
		Problems: slices.DeleteFunc(f.problems[:], func(problem string) bool { return problem == "" }),
	}
	for _, address := range network.Addresses {
		v.Addresses = append(v.Addresses, address.String())
	}
	switch {
	case f.keys > 0 && network.NameTaken && len(v.Addresses) > 0:
		v.Login = fmt.Sprintf("ssh %s@%s status", sshd.User, v.Addresses[0])
	case f.keys > 0:
		v.Login = fmt.Sprintf("ssh %s@%s.local status", sshd.User, f.hostname)
	case f.fingerprint == "" && f.state != waitingForSeed:
		v.Login = ""
	}
	switch {
	case network.TimeSource != "":
		v.TimeSource = "set by " + network.TimeSource
	case f.ntpOff:
		v.TimeSource = "NTP is off"
	}

	var space unix.Statfs_t
	if f.dataDevice != "" && f.stopping == "" && unix.Statfs(paths.Data, &space) == nil {
		free, size := space.Bavail*uint64(space.Bsize), space.Blocks*uint64(space.Bsize)
		if f.mirror != "" {
			f.dataDevice += " on " + f.mirror
		}
		v.Disk = fmt.Sprintf("%s, %s free of %s", f.dataDevice, humanize.IBytes(free), humanize.IBytes(size))
		if space.Flags&unix.ST_RDONLY != 0 {
			v.Problems = append(v.Problems, "The data partition became read-only after an error. Check the disk, and restart the machine.")
		} else if free < lowSpace {
			v.Problems = append(v.Problems, "The data partition is nearly full. Delete a cluster, or enlarge the disk and restart.")
		}
	} else if f.dataDevice == "" && f.fingerprint != "" {
		v.Disk = "none, so the host key lasts for this boot only"
	}

	if daemon := m.daemon.Load(); daemon != nil {
		if failure := daemon.Status().Failure; f.daemon.answers {
			v.State = "Running"
		} else if failure != "" {
			v.Problems = append(v.Problems, "The daemon is being started again, because "+failure)
		}
	}
	v.Problems = slices.Concat(v.Problems, f.daemon.problems, network.Problems)
	if f.stopping != "" {
		v.State, v.Clusters, v.Bidders, v.Problems = f.stopping, nil, nil, nil
	}
	return v
}

// sentence words an error for the console.
func sentence(err error) string {
	text := err.Error()
	return strings.ToUpper(text[:1]) + strings.TrimSuffix(text[1:], ".") + "."
}
