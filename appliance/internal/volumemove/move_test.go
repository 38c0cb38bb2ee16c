package volumemove

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/berth/berth/components/kube"
)

var errCut = errors.New("the command was killed")

// A world is a cluster with the claim default/data on the local volume "old". It binds and reclaims as Kubernetes does.
type world struct {
	*fake.Clientset
	t *testing.T
	// data is what each volume holds, until it is erased.
	data map[string]string
	// writesLeft is how many more writes succeed, unless it is negative.
	writesLeft int
	uids       int
	// copied is called after each copy.
	copied func()
}

func claimFor(namespace, name, volume string) *core.PersistentVolumeClaim {
	return &core.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: core.PersistentVolumeClaimSpec{
		VolumeName: volume, AccessModes: []core.PersistentVolumeAccessMode{core.ReadWriteOnce},
		Resources: core.VolumeResourceRequirements{Requests: core.ResourceList{core.ResourceStorage: resource.MustParse("1Gi")}},
	}}
}

func newWorld(t *testing.T, policy core.PersistentVolumeReclaimPolicy) *world {
	node := &core.Node{ObjectMeta: metav1.ObjectMeta{Name: "desk"}}
	node.Status.Conditions = []core.NodeCondition{{Type: core.NodeReady, Status: core.ConditionTrue}}
	w := &world{Clientset: fake.NewSimpleClientset(node), t: t, data: map[string]string{"old": "first"}, writesLeft: -1, copied: func() {}}
	claim := claimFor("default", "data", "old")
	claim.Labels = map[string]string{"app": "db"}
	w.provision(claim, policy)
	w.PrependReactor("*", "*", w.react)
	return w
}

func (w *world) check(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) provision(claim *core.PersistentVolumeClaim, policy core.PersistentVolumeReclaimPolicy) {
	w.uids++
	claim.UID, claim.Status.Phase = types.UID(fmt.Sprint(w.uids)), core.ClaimBound
	volume := &core.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: claim.Spec.VolumeName}, Spec: core.PersistentVolumeSpec{
		ClaimRef: &core.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}, Capacity: claim.Spec.Resources.Requests,
		PersistentVolumeReclaimPolicy: policy, PersistentVolumeSource: core.PersistentVolumeSource{Local: &core.LocalVolumeSource{Path: "/data"}},
	}}
	w.check(errors.Join(w.Tracker().Add(claim), w.Tracker().Add(volume)))
}

func (w *world) claim(namespace, name string) *core.PersistentVolumeClaim {
	found, _ := w.Tracker().Get(core.SchemeGroupVersion.WithResource("persistentvolumeclaims"), namespace, name) // nil says that there is none
	claim, _ := found.(*core.PersistentVolumeClaim)
	return claim
}

func (w *world) volumes() []core.PersistentVolume {
	list, err := w.Tracker().List(core.SchemeGroupVersion.WithResource("persistentvolumes"), core.SchemeGroupVersion.WithKind("PersistentVolume"), "")
	w.check(err)
	return list.(*core.PersistentVolumeList).Items
}

func (w *world) react(action clienttesting.Action) (bool, runtime.Object, error) {
	if w.writesLeft == 0 {
		return true, nil, errCut
	}
	if action.GetVerb() == "get" || action.GetVerb() == "list" {
		return false, nil, nil
	}
	w.writesLeft--
	defer w.settle()
	if deletion, ok := action.(clienttesting.DeleteActionImpl); ok {
		if claim := w.claim(deletion.Namespace, deletion.Name); claim != nil && len(claim.Finalizers) > 0 {
			claim.DeletionTimestamp = new(metav1.Now())
			return true, nil, w.Tracker().Update(action.GetResource(), claim, claim.Namespace)
		}
	}
	if action.GetVerb() == "delete-collection" {
		return true, nil, nil
	}
	return clienttesting.ObjectReaction(w.Tracker())(action)
}

func (w *world) settle() {
	claims, volumes := core.SchemeGroupVersion.WithResource("persistentvolumeclaims"), core.SchemeGroupVersion.WithResource("persistentvolumes")
	for _, volume := range w.volumes() {
		ref := volume.Spec.ClaimRef
		claim := w.claim(ref.Namespace, ref.Name)
		if claim != nil && claim.DeletionTimestamp != nil && len(claim.Finalizers) == 0 {
			w.check(w.Tracker().Delete(claims, claim.Namespace, claim.Name))
			claim = nil
		}
		switch {
		case ref.UID == "" && claim != nil && claim.UID == "":
			w.uids++
			claim.UID, claim.Spec.VolumeName, claim.Status.Phase = types.UID(fmt.Sprint(w.uids)), volume.Name, core.ClaimBound
			ref.UID = claim.UID
			w.check(errors.Join(w.Tracker().Update(claims, claim, claim.Namespace), w.Tracker().Update(volumes, &volume, "")))
		case ref.UID == "" || claim != nil && claim.UID == ref.UID:
		case volume.Spec.PersistentVolumeReclaimPolicy == core.PersistentVolumeReclaimDelete:
			delete(w.data, volume.Name)
			w.check(w.Tracker().Delete(volumes, "", volume.Name))
		}
	}
}

func (w *world) update(context.Context, source) (string, error) {
	if name := stagingName(w.options().Claim); w.claim(workNamespace, name) == nil {
		w.provision(claimFor(workNamespace, name, "new"), core.PersistentVolumeReclaimDelete)
	}
	w.data["new"] = w.data["old"]
	w.copied()
	return "new", nil
}

func (*world) options() Options {
	return Options{Claim: types.NamespacedName{Namespace: "default", Name: "data"}, Step: func(string) {}}
}

func (w *world) move() (Result, error) {
	m := newMove(w, w.options())
	m.copier = w
	return m.run(w.t.Context())
}

func (w *world) checkMoved(data string, policy core.PersistentVolumeReclaimPolicy) {
	w.t.Helper()
	w.writesLeft = -1
	_, err := w.move()
	w.check(err)
	claim := w.claim("default", "data")
	if claim.Status.Phase != core.ClaimBound || claim.Spec.VolumeName != "new" || w.data["new"] != data || claim.DeletionTimestamp != nil {
		w.t.Fatalf("the claim is %+v, and the volumes hold %v", claim, w.data)
	}
	if _, kept := w.data["old"]; kept != (policy == core.PersistentVolumeReclaimRetain) {
		w.t.Errorf("under %s the volumes hold %v", policy, w.data)
	}
	for _, volume := range w.volumes() {
		if got := volume.Spec.PersistentVolumeReclaimPolicy; got != policy {
			w.t.Errorf("the volume %s has the policy %s, want %s", volume.Name, got, policy)
		}
	}
	journals, err := w.CoreV1().ConfigMaps(workNamespace).List(w.t.Context(), metav1.ListOptions{})
	w.check(err)
	if len(journals.Items) > 0 || w.claim(workNamespace, stagingName(w.options().Claim)) != nil {
		w.t.Error("the journal or the staging claim is left")
	}
}

func TestKilledAfterEachWrite(t *testing.T) { synctest.Test(t, killAfterEachWrite) }

func killAfterEachWrite(t *testing.T) {
	for _, policy := range []core.PersistentVolumeReclaimPolicy{core.PersistentVolumeReclaimDelete, core.PersistentVolumeReclaimRetain} {
		for writes, err := 0, errCut; err != nil; writes++ {
			w := newWorld(t, policy)
			w.writesLeft = writes
			if _, err = w.move(); err != nil && !errors.Is(err, errCut) {
				t.Fatalf("after %d writes: %v", writes, err)
			}
			claim := w.claim("default", "data")
			if _, kept := w.data["old"]; !kept && (claim == nil || claim.Spec.VolumeName != "new" || claim.Status.Phase != core.ClaimBound) {
				t.Fatalf("after %d writes the old data is gone, and the claim is %+v", writes, claim)
			}
			// A claim that is open to pods may be written to before the next run.
			want := "first"
			if claim != nil && claim.DeletionTimestamp == nil {
				want, w.data[claim.Spec.VolumeName] = "second", "second"
			}
			w.checkMoved(want, policy)
			if got := w.claim("default", "data"); got.Labels["app"] != "db" || className(got) != kube.VolumeClass {
				t.Errorf("after %d writes, the new claim is %+v", writes, got)
			}
		}
	}
}

func TestWriteBetweenCopyAndSwitch(t *testing.T) {
	w := newWorld(t, core.PersistentVolumeReclaimDelete)
	w.copied = func() { w.data["old"], w.copied = "second", func() {} }
	w.checkMoved("second", core.PersistentVolumeReclaimDelete)
}

func TestStatefulSetMakesTheClaimFirst(t *testing.T) {
	w := newWorld(t, core.PersistentVolumeReclaimDelete)
	w.PrependReactor("create", "persistentvolumeclaims", func(clienttesting.Action) (bool, runtime.Object, error) {
		theirs := claimFor("default", "data", "")
		theirs.Spec.StorageClassName = new(kube.VolumeClass)
		return false, nil, w.Tracker().Add(theirs)
	})
	w.checkMoved("first", core.PersistentVolumeReclaimDelete)
}

func TestNewerJournalIsLeftAlone(t *testing.T) {
	w := newWorld(t, core.PersistentVolumeReclaimDelete)
	w.check(w.Tracker().Add(&core.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: workNamespace, Name: stagingName(w.options().Claim)}, Data: map[string]string{recordKey: `{"format": 2}`},
	}))
	_, err := w.move()
	if err == nil || !strings.Contains(err.Error(), "newer Berth") || slices.ContainsFunc(w.Actions(), func(a clienttesting.Action) bool { return a.GetVerb() != "get" }) {
		t.Errorf("got %v after %v", err, w.Actions())
	}
}
