//go:build linux

package volumes

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"

	"github.com/berth/berth/tests/internal/rig"
)

// A database is PostgreSQL as a StatefulSet. Its pod borrows the host's programs, and has its socket in its node's /var/log,
// where clients reach it also while the node is cut off.
type database struct {
	*rig.Cluster
	name, programs string
	pod            core.Pod
	// machine runs the pod.
	machine *rig.Machine
}

// startDatabase does not wait for the pod.
func startDatabase(c *rig.Cluster, name, class string) *database {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/pgbench") // the pattern is well formed
	if len(found) == 0 {
		c.T.Fatal("there is no pgbench: install Debian's package postgresql")
	}
	db := &database{Cluster: c, name: name, programs: filepath.Dir(found[0])}
	paths := map[string]string{"/node": "/var/log"}
	for _, path := range []string{"/usr", "/bin", "/lib", "/lib64", "/etc/passwd"} {
		if _, err := os.Stat(path); err == nil {
			paths[path] = path
		}
	}
	const asNobody = "exec setpriv --reuid=65534 --regid=65534 --clear-groups "
	script := fmt.Sprintf(`mkdir -p -m 777 /node/%s; test -e $PGDATA || (%sinitdb --username=postgres --auth=trust --data-checksums --no-locale) &&
		%[2]spostgres -k /node/%[1]s -c listen_addresses= -c shared_buffers=32MB`, name, asNobody)
	c.ApplyFlow(rig.StatefulSet{
		Name: name, Class: class, HostPaths: paths,
		InContainer: fmt.Sprintf(`command: [sh, -c, %q], env: [{name: PGDATA, value: /data/postgres}, {name: PATH, value: "%s:/usr/bin"}],
			lifecycle: {preStop: {exec: {command: [sh, -c, "kill -INT 1"]}}}`, script, db.programs),
	}.Manifest())
	return db
}

// client returns one of PostgreSQL's programs, aimed at the present pod.
func (db *database) client(program string, args ...string) *exec.Cmd {
	cmd := db.Command(filepath.Join(db.programs, program), args...)
	cmd.Env = append(cmd.Env, "PGUSER=postgres", "PGHOST="+filepath.Join(db.machine.Dir, "var/log", db.name))
	return cmd
}

// awaitNext waits until a new pod takes connections on one of some machines.
func (db *database) awaitNext(machines map[string]*rig.Machine) {
	db.T.Helper()
	db.pod = db.AwaitPod(db.name, func(pod core.Pod) bool { return pod.UID != db.pod.UID })
	if db.machine = machines[db.pod.Spec.NodeName]; db.machine == nil {
		db.T.Fatalf("the pod is on node %s", db.pod.Spec.NodeName)
	}
	db.Await(func() error {
		if db.Run(db.client("pg_isready")).Code != 0 {
			return fmt.Errorf("PostgreSQL takes no connections: %+v", db.Run(db.KubectlCommand("logs", db.pod.Name)))
		}
		return nil
	})
}

// count returns the result of a query that gives one number.
func (db *database) count(query string) int {
	db.T.Helper()
	number, err := strconv.Atoi(strings.TrimSpace(db.Output(db.client("psql", "--no-psqlrc", "--tuples-only", "--command", query))))
	rig.Check(db.T, err)
	return number
}

// checkSound wants the indexes to match their tables, and each transaction to be there in whole or not at all.
func (db *database) checkSound() {
	db.T.Helper()
	db.Output(db.client("pg_amcheck", "--install-missing", "--heapallindexed", "--parent-check"))
	if sums := db.count(`SELECT count(DISTINCT sum) FROM (SELECT sum(abalance) FROM pgbench_accounts UNION SELECT sum(tbalance) FROM pgbench_tellers
		UNION SELECT sum(bbalance) FROM pgbench_branches UNION SELECT sum(delta) FROM pgbench_history) AS sums`); sums != 1 {
		db.T.Errorf("the tables have %d different balances", sums)
	}
}

// transaction is pgbench's own, but signs its row of the history. So a commit whose answer was lost cannot hide a lost one.
const transaction = `\set aid random(1, 100000)
\set tid random(1, 10)
\set delta random(-5000, 5000)
BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
SELECT abalance FROM pgbench_accounts WHERE aid = :aid;
UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
UPDATE pgbench_branches SET bbalance = bbalance + :delta WHERE bid = 1;
INSERT INTO pgbench_history VALUES (:tid, 1, :aid, :delta, CURRENT_TIMESTAMP, ':load :client_id');
END;
`

const loadClients = 4

// A load is pgbench, which runs until its server goes.
type load struct {
	name, log string
	ended     chan struct{}
}

// startLoad returns once transactions are being committed.
func (db *database) startLoad(name string) *load {
	l := &load{name, filepath.Join(db.T.TempDir(), "log"), make(chan struct{})}
	cmd := db.client("pgbench", "--no-vacuum", "--file", db.File(transaction), "--define", "load="+name, "--client", fmt.Sprint(loadClients),
		"--rate", "100", "--time", "3600", "--log", "--log-prefix", l.log)
	db.Start(cmd)
	l.log += fmt.Sprint(".", cmd.Process.Pid)
	go func() {
		defer close(l.ended)
		_ = cmd.Wait() // it fails when its server goes
	}()
	db.awaitCommits(l)
	return l
}

func (db *database) committed(l *load) int {
	return db.count(fmt.Sprintf(`SELECT count(*) FROM pgbench_history WHERE filler LIKE '%s %%'`, l.name))
}

func (db *database) awaitCommits(l *load) {
	db.T.Helper()
	want := db.committed(l) + 200
	db.Await(func() error {
		if got := db.committed(l); got < want {
			return fmt.Errorf("the load %s has committed %d transactions, want %d", l.name, got, want)
		}
		return nil
	})
}

// acknowledged waits for the load's end, and returns how many commits each client has heard of.
func (l *load) acknowledged(t testing.TB) (counts [loadClients]int) {
	t.Helper()
	rig.Eventually(t, func() error {
		select {
		case <-l.ended:
			return nil
		default:
			return fmt.Errorf("the server of the load %s still runs", l.name)
		}
	})
	log, err := os.ReadFile(l.log)
	rig.Check(t, err)
	for line := range strings.Lines(string(log)) {
		var client, number, microseconds int
		_, err := fmt.Sscan(line, &client, &number, &microseconds)
		rig.Check(t, err)
		counts[client]++
	}
	return counts
}

// checkKept wants each acknowledged transaction of some loads. A client may have one more, whose answer it never got.
func (db *database) checkKept(loads ...*load) {
	db.T.Helper()
	for _, l := range loads {
		counts := l.acknowledged(db.T)
		db.T.Logf("the clients of the load %s were told of %v commits", l.name, counts)
		for client, want := range counts {
			if got := db.count(fmt.Sprintf(`SELECT count(*) FROM pgbench_history WHERE filler = '%s %d'`, l.name, client)); got < want || got > want+1 {
				db.T.Errorf("node %s has %d of client %d", db.pod.Spec.NodeName, got, client)
			}
		}
	}
	db.checkSound()
}
