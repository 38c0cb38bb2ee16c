//go:build linux

package faults

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// Each of these leaves the cluster as it found it, so they share one.
func TestPostgresIsInterrupted(t *testing.T) {
	d := serve(t, "")
	d.Create("demo")
	t.Run("compaction catches up", func(t *testing.T) { checkCompactionCatchesUp(t, d.For(t)) })
	t.Run("a watch outlasts it", func(t *testing.T) { checkWatchOutlastsPostgres(t, d.For(t)) })
}

func checkCompactionCatchesUp(t *testing.T, d *rig.Daemon) {
	ctx, maps := t.Context(), configMaps(d.Reach("demo").Config())
	before := d.Object("demo")
	database := "cluster_" + before.Status.Instance
	store, err := clientv3.New(clientv3.Config{
		Endpoints: []string{"unix://" + filepath.Join("/run/berth", d.Status.Appliance, before.Status.Instance, "kine.sock")}, Logger: zap.NewNop(),
	})
	rig.Check(t, err)
	defer store.Close()

	// compactBehind asks for a compaction, as the apiserver does every 5 minutes, which a lock holds up until meanwhile has returned.
	compactBehind := func(lock string, meanwhile func()) {
		for range 20 {
			rig.Check(t, put(ctx, maps, "rewritten", 10))
		}
		last, err := store.Get(ctx, "/registry/configmaps/default/rewritten")
		rig.Check(t, err)
		locker := d.Database(database)
		_, err = locker.Exec(ctx, "BEGIN; "+lock)
		rig.Check(t, err)
		_, err = store.Compact(ctx, last.Header.Revision)
		rig.Check(t, err)
		awaitWords(d.Host, "cluster get demo", "revisions behind")
		meanwhile()
		locker.Close(ctx)
		rig.Eventually(t, func() error {
			rows := d.Count(database, `SELECT count(*) FROM kine WHERE name LIKE '%/rewritten'`)
			if lag := d.Object("demo").Status.CompactionLag; rows != 1 || lag != 0 {
				return fmt.Errorf("the key has %d rows, and the lag is %d", rows, lag)
			}
			return nil
		})
		checkUndisturbed(d, before)
	}
	compactBehind("LOCK TABLE kine", func() { time.Sleep(10 * time.Second) })
	// This lock stops a compaction after it has deleted, and before it commits.
	compactBehind("SELECT FROM kine WHERE name = 'compact_rev_key' FOR UPDATE", func() { d.EndPostgres(syscall.SIGKILL) })
}

func TestRewritesLevelOffAndAreReclaimed(t *testing.T) {
	const mib = 1 << 20
	d := serve(t, "")
	maps := configMaps(d.Create("demo").Config())
	before := d.Object("demo")
	// A backup whose reader has stalled must not hold the history. These objects are more than fit into the buffers on its way.
	const bulk = 12
	for i := range bulk {
		rig.Check(t, put(t.Context(), maps, fmt.Sprint("bulk-", i), mib-1<<10))
	}
	backup := d.Command(rig.Binary(), "cluster", "backup", "demo", "--to", "-")
	output, err := backup.StdoutPipe()
	rig.Check(t, err)
	d.Start(backup)
	defer func() { _, _ = backup.Process.Kill(), backup.Wait() }()
	_, err = output.Read(make([]byte, 1))
	rig.Check(t, err)

	var sizes []int
	for range 5 {
		for range size(300, 2000) {
			rig.Check(t, put(t.Context(), maps, "rewritten", 100<<10))
		}
		sizes = append(sizes, d.Count("cluster_"+before.Status.Instance, `SELECT pg_total_relation_size('kine')`)/mib)
	}
	// Each round writes at least 60 MiB.
	if t.Log("MiB after each round:", sizes); slices.Max(sizes) > 128+bulk {
		t.Fatal("the table does not level off")
	}
	if shown := d.Object("demo").Status.DiskBytes; shown < (32+bulk)*mib {
		t.Errorf("the status shows %d bytes", shown)
	}
	// A table may stay at four times its objects, so with these in it the test could not tell whether space is given back.
	for i := range bulk {
		rig.Check(t, maps.Delete(t.Context(), fmt.Sprint("bulk-", i), metav1.DeleteOptions{}))
	}
	rig.Eventually(t, func() error {
		if shown := d.Object("demo").Status.DiskBytes; shown > 16*mib {
			return fmt.Errorf("the table still has %d MiB", shown/mib)
		}
		return nil
	})
	rig.Contains(t, d.Berth("cluster", "get", "demo"), "MiB of disk")
	rig.Contains(t, d.Admin().Kubectl("get", "--raw", "/metrics"), `berth_cluster_disk_bytes{name="demo"`)
	checkUndisturbed(d, before)
}

func checkWatchOutlastsPostgres(t *testing.T, d *rig.Daemon) {
	demo := d.Reach("demo")
	before := d.Object("demo")
	watch, err := configMaps(demo.Config()).Watch(t.Context(), metav1.ListOptions{})
	rig.Check(t, err)
	defer watch.Stop()
	writes := demo.StartWriter()
	seen := make(chan metav1.Object, 1<<16)
	go func() {
		for event := range watch.ResultChan() {
			if object, ok := event.Object.(metav1.Object); ok && object.GetGenerateName() != "" {
				seen <- object
			}
		}
	}()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		writes.AwaitMore()
		d.EndPostgres(signal)
	}
	writes.AwaitMore()
	writes.CheckKept()
	checkUndisturbed(d, before)
	times, last := map[string]int{}, 0
	rig.Eventually(t, func() error {
		for len(seen) > 0 {
			object := <-seen
			revision, _ := strconv.Atoi(object.GetResourceVersion())
			if revision <= last {
				t.Fatalf("revision %d comes after %d", revision, last)
			}
			times[object.GetName()], last = times[object.GetName()]+1, revision
		}
		for _, name := range writes.Written() {
			if times[name] != 1 {
				return fmt.Errorf("the watch saw %s %d times", name, times[name])
			}
		}
		return nil
	})
}

func TestBusyClusterQueuesForConnections(t *testing.T) {
	// Berth's server has 20 connections beyond this setting.
	provider, ctx := serve(t, "postgres: {maxConnections: 30}"), t.Context()
	if most := provider.Count("postgres", `SELECT current_setting('max_connections')::int`); most != 50 {
		t.Fatalf("max_connections is %d", most)
	}
	// Nothing in this configuration keeps one cluster from taking them all.
	d := rig.NewHost(t).Serve(fmt.Sprintf("postgres: {url: %q, clusterConnections: 100}", provider.LendPostgres("password")))
	var clusters []*rig.Cluster
	for i := range size(2, 10) {
		clusters = append(clusters, d.Create(fmt.Sprint("c", i)))
	}
	var clients errgroup.Group
	var busy sync.WaitGroup
	done := make(chan struct{})
	maps := configMaps(clusters[0].Config())
	for i := range 200 {
		busy.Add(1)
		clients.Go(func() error {
			for name, begun := fmt.Sprint("client-", i), sync.OnceFunc(busy.Done); ; begun() {
				err := put(ctx, maps, name, 1<<10)
				if err == nil {
					_, err = maps.Get(ctx, name, metav1.GetOptions{})
				}
				select {
				case <-done:
				default:
					if err == nil {
						continue
					}
				}
				begun()
				return err
			}
		})
	}
	busy.Wait()
	for _, other := range clusters[1:] {
		other.Kubectl("create", "configmap", "served")
	}
	rig.Contains(t, d.Berth("status"), "of 27 connections")
	d.Berth("cluster", "backup", "c1", "--to", filepath.Join(t.TempDir(), "backup"))
	if size(false, true) {
		d.Create("late").Kubectl("get", "namespaces")
	}
	provider.Count("postgres", `SELECT 1`)
	close(done)
	rig.Check(t, clients.Wait())
}

func TestHalfMadeDatabaseIsRedone(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t)
	server := filepath.Join(h.State, "postgres", "server")
	h.Env = []string{"LANG=xx_XX.UTF-9", "LC_ALL=xx_XX.UTF-9", "PGDATA=/nowhere", "TZ=Nowhere/Land"}
	for _, withDaemon := range []bool{true, false} {
		mark := filepath.Join(server, "data.new", "half-made")
		d := h.Launch(h.ServeCommand(""))
		for deadline := time.Now().Add(rig.Patience); ; time.Sleep(time.Millisecond) {
			_, errOld := os.Stat(mark)
			if _, err := os.Stat(filepath.Join(server, "data.new", "global", "pg_control")); err == nil && errOld != nil {
				break
			} else if !d.Alive() || time.Now().After(deadline) {
				t.Fatal("initdb was never seen at work")
			}
		}
		stamp, err := os.ReadFile(filepath.Join(h.State, "berth.json"))
		rig.Check(t, errors.Join(err, json.Unmarshal(stamp, &struct{ Appliance *string }{&d.Status.Appliance})))
		if withDaemon {
			d.Kill()
		}
		rig.Check(t, d.Group().Child("postgres").Remove())
		rig.Eventually(t, func() error {
			if d.Alive() {
				return errors.New("the daemon goes on without a database")
			}
			return nil
		})
		rig.Check(t, os.WriteFile(mark, nil, 0o600))
	}
	d := h.Serve("")
	d.Berth("cluster", "create", "kept")
	d.Berth("cluster", "stop", "kept", "--wait")
	if _, err := os.Stat(filepath.Join(server, "data", "half-made")); err == nil {
		t.Error("the half-made directory was taken")
	}
	d.Stop()

	t.Log("with an empty environment the finished one is kept, and a new one is made")
	fresh := rig.NewHost(t)
	for _, h := range []*rig.Host{h, fresh} {
		bare := h.ServeCommand("", "--state-dir", h.State)
		// The cache is where the tests were given it, which is usually its default place.
		bare.Env = []string{"BERTH_CACHE_DIR=" + os.Getenv("BERTH_CACHE_DIR")}
		h.Launch(bare).AwaitReady()
	}
	h.AwaitReason("kept", api.ReasonStopped)
}
