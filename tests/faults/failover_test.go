//go:build linux

package faults

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func execute(d *rig.Daemon, database string, statements ...string) {
	d.T.Helper()
	conn := d.Database(database)
	defer conn.Close(d.T.Context())
	for _, statement := range append([]string{`SET default_transaction_read_only = off`}, statements...) {
		_, err := conn.Exec(d.T.Context(), statement)
		rig.Check(d.T, err)
	}
}

// readOnly makes databases so for all sessions until undo is called. The sessions that are open then stay read-only, as on a former primary.
func readOnly(d *rig.Daemon, databases ...string) (undo func()) {
	for _, name := range databases {
		execute(d, "postgres", `ALTER DATABASE `+name+` SET default_transaction_read_only = on`,
			`SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND datname = '`+name+`'`)
	}
	return func() {
		for _, name := range databases {
			execute(d, "postgres", `ALTER DATABASE `+name+` RESET default_transaction_read_only`)
		}
	}
}

func TestFailover(t *testing.T) {
	d, ctx := serve(t, ""), t.Context()
	demo := d.Create("demo")
	before, maps := d.Object("demo"), configMaps(demo.Config())
	database, own := "cluster_"+before.Status.Instance, "berth_"+d.Status.Appliance
	demo.Kubectl("create", "configmap", "kept")

	t.Log("while its database is read-only, a cluster serves reads and is not Ready")
	undo := readOnly(d, database)
	rig.Contains(t, fmt.Sprint(put(ctx, maps, "refused", 10)), "read-only")
	d.AwaitReason("demo", api.ReasonDatabaseUnwritable)
	awaitWords(d.Host, "status", "demo: writes fail")
	demo.Kubectl("get", "configmap", "kept")
	undo()
	rig.Eventually(t, func() error { return put(ctx, maps, "resumed", 10) })
	checkUndisturbed(d, before)

	t.Log("while its own databases are, the daemon is not ready")
	undo = readOnly(d, own, own+"_objects")
	awaitWords(d.Host, "status", "the database is read-only")
	d.BerthFails("status", "not ready")
	awaitWords(d.Host, "cluster get demo", "may be out of date")
	d.BerthFails("cluster kubeconfig demo", "read-only")
	undo()
	awaitWords(d.Host, "cluster kubeconfig demo", "client-certificate-data")
	d.Berth("status", "--wait")

	t.Log("when tables lose their newest rows, lists and watches agree with them again, and there are alerts")
	d.Admin().Kubectl("label", "cluster", "demo", "lost=true")
	demo.Kubectl("create", "configmap", "lost")
	watch, err := maps.Watch(ctx, metav1.ListOptions{})
	rig.Check(t, err)
	defer watch.Stop()
	execute(d, own+"_objects", `DELETE FROM kine WHERE id >= (SELECT min(id) FROM kine WHERE position('"lost"' IN value) > 0)`)
	execute(d, database, `DELETE FROM kine WHERE id >= (SELECT id FROM kine WHERE name = '/registry/configmaps/default/lost')`)
	awaitWords(d.Host, "status", "demo: its database lost its newest writes")
	awaitWords(d.Host, "status", own+"_objects lost its newest writes")
	rig.Eventually(t, func() error {
		select {
		case _, open := <-watch.ResultChan():
			if !open {
				return nil
			}
		default:
		}
		return errors.New("the watch goes on")
	})
	rig.Eventually(t, func() error {
		if listed := demo.Kubectl("get", "configmaps") + d.Admin().Kubectl("get", "clusters", "--show-labels"); strings.Contains(listed, "lost") || !strings.Contains(listed, "kept") {
			return fmt.Errorf("the lists are\n%s", listed)
		}
		return nil
	})
	demo.Kubectl("create", "configmap", "lost")
	checkUndisturbed(d, before)

	t.Log("the alert outlasts the store, and a start waits for a read-only database")
	d.Berth("cluster", "stop", "demo", "--wait")
	rig.Contains(t, d.Berth("status"), "demo: its database lost")
	undo = readOnly(d, database)
	d.Berth("cluster", "backup", "demo", "--to", filepath.Join(t.TempDir(), "backup"))
	d.Berth("cluster", "start", "demo")
	awaitWords(d.Host, "status", "demo: writes fail")
	undo()
	d.AwaitReason("demo", api.ReasonServing)
}
