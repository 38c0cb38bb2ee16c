//go:build linux

package nodes

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/oci"
)

func testRestore(w *world) {
	t, nodes := w.t, w.tenant.CoreV1().Nodes()
	w.join("rented", false)
	w.join("desk", true)
	w.join("later", true)
	w.join("rejoined", true)
	w.add(dataVolume("rented"))
	w.reconcile()
	for name, want := range map[string]string{"pvc-1": "", "another": "default/data on node rented"} {
		missing, err := w.Claims.VolumesMissing(t.Context(), w.key, func() (map[string]bool, error) { return map[string]bool{name: true}, nil })
		if missing.String() != want || err != nil {
			t.Errorf("a backup with the volume %s lacks %q (%v), want %q", name, missing, err, want)
		}
	}

	t.Log("the daemon crashes half way, and the backup lacks one Node and has an earlier one of another name")
	finish := w.restore()
	w.restart()
	w.reconcile()
	finish()
	earlier := w.node("rejoined")
	earlier.Spec.PodCIDR = "10.42.200.0/24"
	_, err := nodes.Update(t.Context(), earlier, metav1.UpdateOptions{})
	check(t, err)
	check(t, nodes.Delete(t.Context(), "later", metav1.DeleteOptions{}))
	w.elapse(time.Second)
	w.wantReleased("rented", false)
	for _, name := range []string{"rented", "desk", "later", "rejoined"} {
		w.report(name, core.ConditionTrue)
		w.reconcile()
		record, err := w.records.Node(t.Context(), w.cluster.Status.Instance, name)
		if status := w.claim(name).Status; err != nil || record.LinkKey == nil || status.Phase != api.ClaimRunning || !status.Ready || w.node(name).Spec.PodCIDR != status.PodRange {
			t.Errorf("node %s is %+v (%v)", name, status, err)
		}
	}
	if warnings := w.Claims.Summary(w.cluster.Status.Instance).Nodes.Warnings; len(warnings) > 0 {
		t.Errorf("there are the warnings %q", warnings)
	}
}

// upload begins a load, and returns what sends the rest of the archive and waits for the result.
func (w *world) upload() (finish func() error) {
	var archive bytes.Buffer
	check(w.t, oci.Write(&archive, "a.test/app:1", "amd64", []byte("program")))
	from, to := io.Pipe()
	result, cluster := make(chan error, 1), w.cluster.DeepCopy()
	go func() {
		_, err := w.Images.Load(w.t.Context(), cluster, from, "")
		_ = from.Close()
		result <- err
	}()
	_, _ = to.Write(archive.Next(100)) // the result says what failed
	return func() error {
		_, _ = io.Copy(to, &archive)
		_ = to.Close()
		return <-result
	}
}

func (w *world) wantInterrupted(err error) {
	w.t.Helper()
	if !strings.Contains(fmt.Sprint(err), "is not kept") {
		w.t.Errorf("the load ends with %v", err)
	}
}

func testLoadDuringRestore(w *world) {
	before, running := w.cluster.DeepCopy(), w.upload()
	w.restore()()
	w.wantInterrupted(running())

	w.t.Log("so does one that waited for its turn")
	after := w.cluster
	w.cluster = before
	w.wantInterrupted(w.upload()())
	if list, err := w.Images.List(after); len(list.Items) > 0 || err != nil {
		w.t.Errorf("the cluster has %v (%v)", list, err)
	}
	if _, err := os.Stat(w.dir + "/" + before.Status.Instance); err == nil {
		w.t.Error("the old instance has a directory again")
	}
}

func testLoadDuringDeletion(w *world) {
	running := w.upload()
	check(w.t, w.objects.Delete(w.t.Context(), w.cluster))
	w.wantInterrupted(running())
}

func testLoadBeforeRestore(w *world) {
	check(w.t, w.upload()())
	w.restore()()
	if list, err := w.Images.List(w.cluster); len(list.Items) != 1 || err != nil {
		w.t.Errorf("the cluster has %v (%v)", list, err)
	}
}
