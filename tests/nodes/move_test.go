//go:build linux

package nodes

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/tests/internal/rig"
)

// oddFiles makes what a careless copy would change. Beside the file "noise", they are more than the claim asks for.
const oddFiles = `mkdir -p 'a dir/empty' && echo secret >'a dir/own' && chown -R 999:998 'a dir' && chmod 2750 'a dir' && chmod 4700 'a dir/own' &&
	ln 'a dir/own' hard && ln -s /nowhere soft && chown -h 7:7 soft && mkfifo pipe && printf x >"$(printf -- '-new\nline\377')" &&
	truncate -s 200M sparse && echo end >>sparse && touch -d '2001-02-03 04:05:06.789' hard && chown 999:998 . && chmod 0710 .`

const describeFiles = `find . -printf '%p %y %m %U %G %l\n' -type f -printf '%p %n %s %T@\n' | LC_ALL=C sort && cksum noise hard sparse`

func TestMoveLocalVolume(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	h, m := net.Connect(rig.NewHost(t)), rig.NewMachine(net.BehindNAT())
	h.Serve(`{links: {addresses: [11.0.1.2]}, volumes: {limit: 1Gi}}`)
	c := h.Create("web")
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	c.Join(m, "desk")
	user := pod("user", "volumeMounts: [{name: data, mountPath: /data}]", "volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]")
	c.ApplyFlow(user, fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data, labels: {app: db}, annotations: {note: kept},
		ownerReferences: [{apiVersion: v1, kind: Namespace, name: default, uid: %s}]},
		spec: {storageClassName: local, accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Mi}}}}`, c.Kubectl("get", "ns/default", "-o", "jsonpath={.metadata.uid}")))
	c.AwaitPod("user", nil)
	old := readClaim(c)
	dir, noise := filepath.Join(m.Dir, "var/lib/berth-node/volumes", old.Spec.VolumeName), make([]byte, 32<<20)
	_, err := io.ReadFull(rand.NewChaCha8([32]byte{}), noise)
	rig.Check(t, err)
	rig.Check(t, os.WriteFile(filepath.Join(dir, "noise"), noise, 0o640))
	rig.Check(t, unix.Setxattr(filepath.Join(dir, "noise"), "trusted.note", []byte("kept"), 0))
	before := h.Output(h.Command("sh", "-c", `cd "$0" && `+oddFiles+" && "+describeFiles, dir))
	rig.Check(t, unix.Mknod(filepath.Join(dir, "socket"), unix.S_IFSOCK|0o600, 0))

	t.Log("a refusal names its cause, and leaves nothing")
	h.BerthFails("volume move web default/other", "there is no PersistentVolumeClaim default/other")
	h.BerthFails("volume move web default/data", "these pods use the claim default/data: user", "kubectl -n default delete pod user")
	c.Kubectl("delete", "pod/user")
	h.BerthFails("volume move web default/data --size 2Gi", "volumes.limit")
	nothingLeft := func() {
		t.Helper()
		c.Await(func() error {
			if left := c.Kubectl("-n", "kube-system", "get", "pods,pvc,configmaps", "-o", "name"); strings.Contains(left, "berth-move") {
				return fmt.Errorf("the move has left:\n%s", left)
			}
			return nil
		})
	}
	nothingLeft()

	t.Log("a move that was killed is finished by the next")
	killMove(c, "copying")
	killMove(c, "binding")
	h.Berth("volume", "move", "web", "default/data")
	h.Berth("volume", "move", "web", "default/data")
	nothingLeft()
	c.AwaitKubectl("!NotFound", "get", "pv", old.Spec.VolumeName)
	moved := readClaim(c)
	if *moved.Spec.StorageClassName != "berth" || moved.Labels["app"] != "db" || moved.Annotations["note"] != "kept" || len(moved.OwnerReferences) != 1 {
		t.Errorf("the new claim is %+v", moved)
	}

	t.Log("a pod finds its files as they were")
	c.ApplyFlow(user)
	mount := fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~csi/%s/mount", c.AwaitPod("user", nil).UID, moved.Spec.VolumeName)
	if after := m.Output(m.Shell("cd " + mount + " && " + describeFiles)); after != before {
		t.Errorf("the files were\n%s\nand are\n%s", before, after)
	}
	if archive := m.Output(m.Shell("tar -c --xattrs --xattrs-include='*' -C " + mount + " noise | head -c 1024")); !strings.Contains(archive, "trusted.note=kept") {
		t.Errorf("the extended attribute is not in %q", archive)
	}
	checkKeptVolume(c, moved.Spec.VolumeName)
}

func readClaim(c *rig.Cluster) *core.PersistentVolumeClaim {
	claim, err := c.Client().CoreV1().PersistentVolumeClaims("default").Get(c.T.Context(), "data", metav1.GetOptions{})
	rig.Check(c.T, err)
	return claim
}

// killMove kills a move as soon as it has shown a step.
func killMove(c *rig.Cluster, step string) {
	c.T.Helper()
	cmd := c.Command(rig.Binary(), "volume", "move", c.Name, "default/data", "--timeout", rig.Patience.String())
	steps, err := cmd.StderrPipe()
	rig.Check(c.T, err)
	c.Start(cmd)
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	var shown bytes.Buffer
	for lines := bufio.NewScanner(io.TeeReader(steps, &shown)); lines.Scan(); {
		if strings.HasPrefix(lines.Text(), step) {
			return
		}
	}
	c.T.Fatalf("the move ended before %s:\n%s", step, &shown)
}

// checkKeptVolume follows the volume of the pod "user" from its use to its deletion.
func checkKeptVolume(c *rig.Cluster, name string) {
	c.T.Log("the volume is shown, and can be deleted by name once it is kept")
	listed := func(words string, want bool) {
		c.T.Helper()
		c.Await(func() error {
			if list := strings.Join(strings.Fields(c.Berth("volume", "list", c.Name)), " "); strings.Contains(list, words) != want {
				return fmt.Errorf("the volumes are %q; %q should be in that: %t", list, words, want)
			}
			return nil
		})
	}
	listed("desk In use", true)
	if metrics := c.Admin().Kubectl("get", "--raw", "/metrics"); !strings.Contains(metrics, fmt.Sprintf(`berth_volume_info{claim="default/data",name="web",namespace="default",node="desk",volume=%q} 1`, name)) {
		c.T.Errorf("the metrics lack the volume:\n%s", metrics)
	}
	c.BerthFails("cluster delete web", "Retain: default/data of cluster web", "--yes")
	c.BerthFails("volume delete web --yes "+name, "delete its claim")
	c.Kubectl("patch", "pv", name, "-p", `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`)
	c.Kubectl("delete", "pod/user", "pvc/data", "pv/"+name)
	listed("- Kept", true)
	listed("default/data", true)
	c.BerthFails("volume delete web "+name, "nothing was changed")
	c.Berth("volume", "delete", "web", name, "--yes")
	listed(name, false)
}
