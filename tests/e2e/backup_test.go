//go:build linux

package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"filippo.io/age"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

func newAgeKey(t testing.TB) *age.X25519Identity {
	key, err := age.GenerateX25519Identity()
	rig.Check(t, err)
	return key
}

func readAll(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	rig.Check(t, err)
	return data
}

func revisionOf(t testing.TB, version string) int64 {
	t.Helper()
	revision, err := strconv.ParseInt(version, 10, 64)
	rig.Check(t, err)
	return revision
}

func configMaps(t testing.TB, client *kubernetes.Clientset) *core.ConfigMapList {
	t.Helper()
	list, err := client.CoreV1().ConfigMaps("default").List(context.Background(), metav1.ListOptions{})
	rig.Check(t, err)
	return list
}

// reachedAt returns a cluster with the kubeconfig of another, whose address is changed.
func reachedAt(d *rig.Daemon, name string, original *rig.Cluster) *rig.Cluster {
	text := strings.Replace(string(readAll(d.T, original.Kubeconfig)), original.Config().Host, d.Object(name).Status.URL, 1)
	return &rig.Cluster{Host: d.Host, Name: name, Kubeconfig: d.File(text)}
}

func revokeKubeconfig(c *rig.Cluster) {
	c.T.Helper()
	var pair pki.Pair
	rig.Check(c.T, pair.UnmarshalText(slices.Concat(c.Config().CertData, c.Config().KeyData)))
	c.Berth("cluster", "revoke", c.Name, pki.Serial(pair.Cert))
}

func isRevoked(c *rig.Cluster) {
	c.T.Helper()
	c.Fails(c.KubectlCommand("get", "--raw", "/version"), "revoked")
}

// hasOnly fails unless the appliance has just the databases, leases and keys of its clusters.
func hasOnly(d *rig.Daemon, clusters int) {
	d.T.Helper()
	own := "berth_" + d.Status.Appliance
	rig.Eventually(d.T, func() error {
		counts := []int{
			d.Count(own, `SELECT count(*) FROM pg_database WHERE datname ~ '^cluster_[0-9a-f]+$'`),
			d.Count(own, `SELECT count(*) FROM instances`),
			d.Count(own, `SELECT count(*) FROM secrets WHERE path LIKE 'clusters/%/identity'`),
			d.Count(own, `SELECT count(*) FROM restores`),
		}
		if want := []int{clusters, clusters, clusters, 0}; !slices.Equal(counts, want) {
			return fmt.Errorf("databases, leases, keys and restores number %v, want %v", counts, want)
		}
		return nil
	})
}

func TestBackupMovesACluster(t *testing.T) {
	d, key, ctx := serve(t, ""), newAgeKey(t), t.Context()
	web := d.Create("web", "--sleep-after", "9h", "--delete-after", "9h")
	web.Kubectl("create", "secret", "generic", "database", "--from-literal", "password=hush")
	web.Kubectl("create", "serviceaccount", "robot")
	token := strings.TrimSpace(web.Kubectl("create", "token", "robot"))
	revokedBefore, revokedAfter := d.Reach("web"), d.Reach("web")
	revokeKubeconfig(revokedBefore)

	t.Log("a backup is taken under writes")
	writes, file := web.StartWriter(), filepath.Join(t.TempDir(), "web's backup")
	writes.AwaitMore()
	before := writes.Written()
	d.Berth("cluster", "backup", "web", "--to", file, "--recipients-file", d.File("\ufeff"+key.Recipient().String()+"\r\n"))
	writes.AwaitMore()
	writes.CheckKept()
	if found, err := os.Stat(file); err != nil || found.Mode() != 0o600 {
		t.Errorf("the file is %v: %v", found, err)
	}
	rig.Contains(t, d.Berth("cluster", "get", "web"), "last backup")
	revokeKubeconfig(revokedAfter)
	source := configMaps(t, web.Client())

	t.Log("a second appliance refuses what is not a whole backup, and keeps nothing of it")
	second, identity := rig.NewHost(t).Serve(""), d.File("\ufeff"+key.String()+"\r\n")
	sealed, plain := string(readAll(t, file)), d.Berth("cluster", "backup", "web", "--to", "-")
	changed := []byte(plain)
	changed[len(changed)/2] ^= 1
	for _, bad := range [][2]string{
		{plain[:len(plain)-1], "cut or changed"}, {string(changed), "cut or changed"}, {sealed[:len(sealed)-1], "cut or changed"},
		{strings.Replace(plain, " 1\n", " 3\n", 1), "newer Berth"}, {"kind: List\nitems: []\n", "not a Berth backup"}, {"", "empty"},
	} {
		second.Fails(second.Command(rig.Binary(), "cluster", "restore", "moved", "--from", d.File(bad[0]), "--identity", identity), bad[1])
	}
	second.Fails(second.Command(rig.Binary(), "cluster", "restore", "moved", "--from", file), "encrypted", "--identity")
	hasOnly(second, 0)

	t.Log("it restores one from standard input, through a kubeconfig alone")
	restore := second.Command(rig.Binary(), "cluster", "restore", "moved", "--from", "-", "--identity", identity, "--keep-keys", "--wait",
		"--state-dir", "/nowhere", "--kubeconfig", second.Admin().Kubeconfig)
	restore.Stdin = strings.NewReader(sealed)
	rig.Contains(t, second.Output(restore), "cluster moved is Ready")
	moved, object := reachedAt(second, "moved", web), second.Object("moved")
	if object.Status.Instance == d.Object("web").Status.Instance || object.Spec.SleepAfter == nil || object.Spec.DeleteAfter != nil || len(object.Annotations) > 0 {
		t.Errorf("the restored cluster is %+v", object)
	}
	rig.Contains(t, moved.Kubectl("get", "secret", "database", "-o", "go-template={{.data.password | base64decode}}"), "hush")
	robot := rest.AnonymousClientConfig(moved.Config())
	robot.BearerToken = token
	if _, err := kubernetes.NewForConfigOrDie(robot).Discovery().RESTClient().Get().AbsPath("/api").DoRaw(ctx); err != nil {
		t.Errorf("the ServiceAccount's token gives %v", err)
	}
	isRevoked(reachedAt(second, "moved", revokedBefore))

	t.Log("it holds the writes up to one revision, and none after")
	restored := map[string]bool{}
	for _, kept := range configMaps(t, moved.Client()).Items {
		restored[kept.Name] = true
	}
	slices.SortFunc(source.Items, func(a, b core.ConfigMap) int {
		return int(revisionOf(t, a.ResourceVersion) - revisionOf(t, b.ResourceVersion))
	})
	for i, written := range source.Items {
		if restored[written.Name] != (i < len(restored)) || slices.Contains(before, written.Name) && !restored[written.Name] {
			t.Fatalf("of %d writes %d are restored, but for write %d that is %t", len(source.Items), len(restored), i, restored[written.Name])
		}
	}
	if len(restored) >= len(source.Items) {
		t.Error("writes that came after the backup are in it")
	}
	moved.Kubectl("create", "configmap", "later")

	t.Log("a revocation outlasts its cluster")
	second.Stop()
	d.Berth("cluster", "delete", "web", "--wait")
	d.Berth("cluster", "restore", "again", "--from", file, "--identity", identity, "--keep-keys", "--wait")
	isRevoked(reachedAt(d, "again", revokedAfter))

	t.Log("a sleeping cluster is backed up where it lies")
	d.Berth("cluster", "sleep", "again")
	rig.Contains(t, d.Berth("cluster", "backup", "again", "--to", t.TempDir()), "/again-", ".berth")
	if phase := d.Object("again").Phase(); phase != api.PhaseSleeping {
		t.Errorf("the cluster is %s", phase)
	}
}

// crashRestore kills the daemon when a restore has come to wait for a lock, and starts another.
func crashRestore(d *rig.Daemon, file, lock string) *rig.Daemon {
	d.T.Helper()
	ctx, own := context.Background(), "berth_"+d.Status.Appliance
	conn := d.Database(own)
	_, err := conn.Exec(ctx, "BEGIN; "+lock)
	rig.Check(d.T, err)
	restore := d.Command(rig.Binary(), "cluster", "restore", "web", "--from", file)
	d.Start(restore)
	rig.Eventually(d.T, func() error {
		if d.Count(own, `SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = $1`, own) == 0 {
			return errors.New("the restore has not reached the lock")
		}
		return nil
	})
	d.Kill()
	if restore.Wait() == nil {
		d.T.Error("the command succeeded without its daemon")
	}
	rig.Check(d.T, conn.Close(ctx))
	return d.Serve("")
}

func TestRestoreReplacesAllOrNothing(t *testing.T) {
	t.Parallel()
	ca, err := pki.NewCA("web")
	rig.Check(t, err)
	leaf, err := ca.Issue(pki.Leaf{Hosts: []string{"berth.test", "*.berth.test"}, NotAfter: pki.Forever()})
	rig.Check(t, err)
	host, ctx := rig.NewHost(t), t.Context()
	d := host.Serve(fmt.Sprintf("sharedPort: {url: 'https://berth.test', certFile: %q, keyFile: %[1]q}", host.File(string(leaf.PEM()))))
	clientOf := func(c *rig.Cluster) *kubernetes.Clientset {
		cfg := c.Config()
		cfg.Dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return host.Dial(ctx, network, "127.0.0.1:443")
		}
		return kubernetes.NewForConfigOrDie(cfg)
	}
	create := func(client *kubernetes.Clientset, name string) {
		_, err := client.CoreV1().ConfigMaps("default").Create(ctx, &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		rig.Check(t, err)
	}
	has := func(client *kubernetes.Clientset, name string) bool {
		return slices.ContainsFunc(configMaps(t, client).Items, func(m core.ConfigMap) bool { return m.Name == name })
	}
	web, revoked, file := d.Create("web"), d.Reach("web"), filepath.Join(t.TempDir(), "web.berth")
	create(clientOf(web), "earlier")
	d.Berth("cluster", "backup", "web", "--to", file)
	create(clientOf(web), "later")
	revokeKubeconfig(revoked)
	issuedLater, first := d.Reach("web"), d.Object("web")

	t.Log("a crash just before the commit changes nothing")
	d = crashRestore(d, file, "LOCK backed_up")
	now := d.AwaitReason("web", api.ReasonServing)
	if now.Status.Instance != first.Status.Instance || !slices.Equal(rig.PIDs(now), rig.PIDs(first)) || !has(clientOf(web), "later") {
		t.Fatalf("the cluster has changed: %+v", now.Status)
	}
	hasOnly(d, 1)

	t.Log("after a crash just behind it, the next daemon finishes the restore")
	seen := configMaps(t, clientOf(web)).ResourceVersion
	d = crashRestore(d, file, "SELECT FROM instances FOR UPDATE")
	now = d.AwaitReason("web", api.ReasonServing)
	if now.Status.Instance == first.Status.Instance || now.Status.URL != first.Status.URL || now.Status.Front.Port != first.Status.Front.Port {
		t.Fatalf("the cluster was %+v and is %+v", first.Status, now.Status)
	}
	hasOnly(d, 1)
	if d.Group().Child(first.Status.Instance).Populated() {
		t.Error("the members of the instance that was replaced still run")
	}
	if !has(clientOf(web), "earlier") || has(clientOf(issuedLater), "later") {
		t.Error("the objects are not the backup's")
	}

	movedOn := func() {
		t.Helper()
		if revisionOf(t, configMaps(t, clientOf(web)).Items[0].ResourceVersion) <= revisionOf(t, seen) {
			t.Errorf("an object's revision is not beyond %s", seen)
		}
		watcher, err := clientOf(web).CoreV1().ConfigMaps("default").Watch(ctx, metav1.ListOptions{ResourceVersion: seen, TimeoutSeconds: new(int64(60))})
		rig.Check(t, err)
		defer watcher.Stop()
		if event := <-watcher.ResultChan(); event.Type != watch.Error || !apierrors.IsResourceExpired(apierrors.FromObject(event.Object)) {
			t.Errorf("a watch from before goes on with %+v", event)
		}
		if _, err := clientOf(revoked).Discovery().ServerVersion(); !apierrors.IsUnauthorized(err) {
			t.Errorf("a kubeconfig that was revoked after the backup gives %v", err)
		}
	}
	movedOn()

	t.Log("it is the same with no crash, and for the second time")
	seen = configMaps(t, clientOf(web)).ResourceVersion
	rig.Contains(t, d.Berth("cluster", "restore", "web", "--from", file, "--wait"), "Ready at "+first.Status.URL)
	movedOn()
	hasOnly(d, 1)

	t.Log("another cluster's backup replaces nothing")
	d.Admin().Apply(coldCluster("cold", ""))
	d.AwaitReason("cold", api.ReasonStopped)
	other := d.Command(rig.Binary(), "cluster", "restore", "cold", "--from", "-")
	other.Stdin = bytes.NewReader(readAll(t, file))
	d.Fails(other, "the backup is of another one")
}
