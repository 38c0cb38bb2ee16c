//go:build linux

package faults

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/tests/internal/rig"
)

// trap holds each write that records a new step just before its commit, and names the step where another session sees it.
const trap = `
	CREATE TABLE steps (step text PRIMARY KEY);
	CREATE FUNCTION trap() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
	DECLARE
		written jsonb := to_jsonb(NEW);
		what text := concat(TG_OP, TG_TABLE_NAME, written->'identity' = 'null', written->'provisioned', written->'bootstrapped');
	BEGIN
		IF TG_TABLE_NAME = 'kine' THEN
			IF NEW.name NOT LIKE '%/clusters/%' THEN RETURN NULL; END IF;
			written := nullif(convert_from(NEW.value, 'UTF8'), '')::jsonb;
			what := concat(written->'metadata'->'finalizers', written->'metadata' ? 'deletionTimestamp', written->'status'->'slot',
				(written->'spec') - 'startRequests', -- each retry raises that
				regexp_replace(concat(written->'status'->'upgrade'->'message', jsonb_path_query_array(written, '$.status.conditions[*].reason'),
					jsonb_path_query_array(written, '$.status.conditions[*].message')), '[0-9.]+m?', '', 'g'));
		END IF;
		what := 'step ' || md5(what);
		IF NOT EXISTS (SELECT FROM steps WHERE step = what) THEN
			PERFORM set_config('application_name', what, true), pg_advisory_xact_lock_shared(7);
		END IF;
		RETURN NULL;
	END $$;
	SELECT pg_advisory_lock(7);`

// A killer ends the daemon at every step that it has not ended it at before.
type killer struct {
	*rig.Daemon
	traps []*pgx.Conn
	// undone has the steps at which the daemon was killed before their write.
	undone map[string]bool
}

func newKiller(d *rig.Daemon) *killer {
	k := &killer{Daemon: d, undone: map[string]bool{}}
	for suffix, tables := range map[string][]string{"": {"instances", "secrets"}, "_objects": {"kine"}} {
		conn, script := d.Database("berth_"+d.Status.Appliance+suffix), trap
		for _, table := range tables {
			script += "CREATE TRIGGER trap AFTER INSERT OR UPDATE OR DELETE ON " + table + " FOR EACH ROW EXECUTE FUNCTION trap();"
		}
		_, err := conn.Exec(d.T.Context(), script)
		rig.Check(d.T, err)
		k.traps = append(k.traps, conn)
	}
	return k
}

// strike kills the daemon if it is at a new step. In full size the step's write is first lost, and the next time it commits unheard.
func (k *killer) strike() bool {
	t, ctx := k.T, k.T.Context()
	for _, conn := range k.traps {
		var step string
		var backend int
		err := conn.QueryRow(ctx, `SELECT application_name, pid FROM pg_stat_activity
			WHERE datname = current_database() AND wait_event = 'advisory' AND application_name LIKE 'step %'`).Scan(&step, &backend)
		if errors.Is(err, pgx.ErrNoRows) {
			continue
		}
		rig.Check(t, err)
		k.Kill()
		if size(false, true) && !k.undone[step] {
			k.undone[step] = true
			_, err = conn.Exec(ctx, `SELECT pg_terminate_backend($1, 60000)`, backend)
		} else {
			_, err = conn.Exec(ctx, `INSERT INTO steps VALUES ('`+step+`') ON CONFLICT DO NOTHING; SELECT pg_advisory_unlock(7)`)
			rig.Check(t, err)
			_, err = conn.Exec(ctx, `SELECT pg_advisory_lock(7)`)
		}
		rig.Check(t, err)
		k.Daemon = k.Launch(k.ServeCommand(""))
		return true
	}
	return false
}

// insist repeats a script until it succeeds, and wants the daemon killed a number of times on the way.
func (k *killer) insist(least int, script string) {
	k.T.Helper()
	ended, kills := make(chan error, 1), 0
	ended <- errors.New("not begun")
	for deadline := time.Now().Add(rig.Patience); ; time.Sleep(20 * time.Millisecond) {
		if k.strike() {
			kills, deadline = kills+1, time.Now().Add(rig.Patience)
		}
		select {
		case err := <-ended:
			if err == nil {
				if k.T.Logf("%d kills: %s", kills, script); kills < least {
					k.T.Errorf("want %d kills at the least", least)
				}
				return
			}
			cmd := k.Command("sh", "-c", "PATH=$0:$PATH; sleep 0.3; berth status --wait || exit; "+script, filepath.Dir(rig.Binary()))
			k.Start(cmd)
			go func() { ended <- cmd.Wait() }()
		default:
		}
		if !k.Alive() || time.Now().After(deadline) {
			k.T.Fatalf("%s does not succeed", script)
		}
	}
}

// disarm leaves a daemon that is ready.
func (k *killer) disarm() {
	for _, conn := range k.traps {
		conn.Close(k.T.Context())
	}
	k.AwaitReady()
}

func TestDaemonIsKilledAtEachStep(t *testing.T) {
	d := serve(t, "")
	before, k := d.Census(), newKiller(d)
	const serving = "berth cluster get demo | grep ProcessGroupServing"
	k.insist(8, "berth cluster create demo --version 1.34.0; "+serving)
	k.insist(0, "berth cluster kubeconfig demo >$HOME/kubeconfig && "+rig.Program("kubectl")+" --kubeconfig $HOME/kubeconfig create configmap kept")
	if size(false, true) {
		k.insist(4, "berth cluster upgrade demo --version 1.34.3 --wait")
		k.insist(0, serving+" && "+rig.Program("kubectl")+" --kubeconfig $HOME/kubeconfig get configmap kept")
	}
	k.insist(2, "berth cluster stop demo --wait")
	k.insist(4, "berth cluster delete demo --wait --ignore-not-found")
	k.disarm()
	checkCensus(k.Daemon, before)
}

func checkCensus(d *rig.Daemon, want map[string]int) {
	d.T.Helper()
	rig.Eventually(d.T, func() error {
		if got := d.Census(); !maps.Equal(got, want) {
			return fmt.Errorf("the counts are\n%v, want\n%v", got, want)
		}
		return nil
	})
}

func TestDaemonIsKilledWhileItDefinesItsKinds(t *testing.T) {
	d := serve(t, "")
	objects := d.Database("berth_" + d.Status.Appliance + "_objects")
	d.Kill()
	// This leaves the store as it was just after the kind's names were accepted.
	lost, err := objects.Exec(t.Context(), `DELETE FROM kine WHERE CASE WHEN name LIKE '%/customresourcedefinitions/clusters.%' THEN
		convert_from(value, 'UTF8')::jsonb @> '{"status": {"conditions": [{"type": "Established", "status": "True"}]}}' END`)
	if err != nil || lost.RowsAffected() == 0 {
		t.Fatalf("%d writes are undone: %v", lost.RowsAffected(), err)
	}
	d.Serve("").Berth("cluster", "list")
}
