//go:build linux

package export

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/volume/store"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type noNodes struct{ *volumes.Service }

func (n noNodes) SnapshotVolumes(_ context.Context, instance string) (*store.Snapshot, error) {
	return n.Of(instance).Store.Snapshot()
}

// stored returns a bound PersistentVolume as an apiserver stores it.
func stored(t *testing.T, handle string, edit func(*core.PersistentVolume)) kine.Object {
	pv := &core.PersistentVolume{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolume"}}
	pv.Spec.CSI = &core.CSIPersistentVolumeSource{Driver: kube.VolumeDriver, VolumeHandle: handle}
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Status.Phase = core.PersistentVolumeReclaimDelete, core.VolumeBound
	if edit != nil {
		edit(pv)
	}
	var value bytes.Buffer
	must(t, protobuf.NewSerializer(scheme.Scheme, scheme.Scheme).Encode(pv, &value))
	return kine.Object{Key: backup.VolumeKeys + "pv", Value: value.Bytes()}
}

func TestEachPersistentVolumeNeedsItsVolume(t *testing.T) {
	service, cluster := &volumes.Service{Dir: t.TempDir()}, api.NewCluster("web", "")
	cluster.Status = api.ClusterStatus{Instance: "first", Appliance: "here"}
	objects := fake.NewClientBuilder().WithScheme(api.NewScheme()).WithObjects(cluster).Build()
	e := &Exporter{Objects: objects, Volumes: service, Nodes: noNodes{service}, Appliance: "here"}
	add := func(name string, block bool) {
		must(t, service.Of("first").Store.Import(store.Spec{Name: name, Size: store.MinSize, Block: block}, func(io.WriterAt) error { return nil }))
	}
	add("whole", true)
	add("blank", false)
	snapshot, err := e.snapshotVolumes(t.Context(), cluster.DeepCopy())
	must(t, err)
	defer snapshot.close()
	add("new", true)

	release := func(pv *core.PersistentVolume) { pv.Status.Phase = core.VolumeReleased }
	for i, row := range []struct {
		object kine.Object
		want   string
	}{
		{stored(t, "whole", nil), "<nil>"},
		{stored(t, "blank", nil), "no superblock left"},
		{stored(t, "new", nil), errNewVolume.Error()},
		{stored(t, "gone", nil), "delete the PersistentVolume pv"},
		{stored(t, "gone", func(pv *core.PersistentVolume) { pv.DeletionTimestamp = new(metav1.Now()) }), "--without-volumes"},
		{stored(t, "gone", release), "<nil>"},
		{stored(t, "gone", func(pv *core.PersistentVolume) {
			release(pv)
			pv.Spec.PersistentVolumeReclaimPolicy = core.PersistentVolumeReclaimRetain
		}), "not on this appliance"},
		{stored(t, "gone", func(pv *core.PersistentVolume) { pv.Spec.CSI.Driver = "another" }), "<nil>"},
		{stored(t, "gone", func(pv *core.PersistentVolume) { pv.Spec.CSI = nil }), "<nil>"},
	} {
		if err := snapshot.check(row.object); !strings.Contains(fmt.Sprint(err), row.want) {
			t.Errorf("row %d gives %v, want %s", i, err, row.want)
		}
	}

	t.Log("only the appliance that runs the cluster from start to end takes its volumes")
	disks, ignore := snapshot.disks(t.Context()), func(int64, []byte) error { return nil }
	must(t, disks[0].Each(ignore))
	cluster.Status.Appliance = "there"
	must(t, objects.Update(t.Context(), cluster))
	_, errElsewhere := e.snapshotVolumes(t.Context(), cluster)
	if text := fmt.Sprint(errors.Join(disks[1].Each(ignore), errElsewhere)); !strings.Contains(text, "taken over meanwhile") || !strings.Contains(text, "back it up there") {
		t.Errorf("got %s", text)
	}
}
