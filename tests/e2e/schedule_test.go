//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	s3keys "github.com/minio/minio-go/v7/pkg/credentials"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/tests/internal/rig"
)

const s3Secret = "s3/secret+key"

// seaweed runs an S3 server with the bucket "backups" on a host, until the test ends.
func seaweed(h *rig.Host) *minio.Client {
	h.T.Helper()
	weed, err := exec.LookPath("weed")
	if err != nil {
		h.T.Fatalf("%v: `make test-tools` installs SeaweedFS", err)
	}
	users := h.File(`{"identities": [{"name": "berth", "credentials": [{"accessKey": "berth", "secretKey": "` + s3Secret + `"}], "actions": ["Admin", "Read", "Write", "List"]}]}`)
	cmd := h.Command(weed, "-logdir", h.T.TempDir(), "server", "-s3", "-s3.config", users, "-dir", h.T.TempDir(), "-ip", "127.0.0.1", "-master.peers", "none",
		"-master.volumeSizeLimitMB", "16", "-volume.max", "32", "-volume.minFreeSpace", "1MiB")
	h.Start(cmd)
	h.T.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	s3, err := minio.New("127.0.0.1:8333", &minio.Options{
		Creds: s3keys.NewStaticV4("berth", s3Secret, ""), Transport: &http.Transport{DialContext: h.Dial}, MaxRetries: 1,
	})
	rig.Check(h.T, err)
	return s3
}

// builtinVault opens a daemon's vault beside it.
func builtinVault(d *rig.Daemon) (*postgres.Server, vault.Vault) {
	d.T.Helper()
	ctx, password := context.Background(), string(readAll(d.T, filepath.Join(d.State, "postgres", "password")))
	address := url.URL{Scheme: "postgres", User: url.UserPassword("postgres", password), Path: "/postgres", RawQuery: "host=/run/berth/" + d.Status.Appliance + "/postgres"}
	server, err := postgres.Connect(ctx, address.String(), 4)
	rig.Check(d.T, err)
	d.T.Cleanup(func() { server.Close() })
	pool, err := server.Open(ctx, postgres.Database{Name: "berth_" + d.Status.Appliance, Connections: 1, Shared: true})
	rig.Check(d.T, err)
	d.T.Cleanup(pool.Close)
	secrets, err := vault.OpenBuiltin(ctx, pool, filepath.Join(d.State, "vault.key"))
	rig.Check(d.T, err)
	return server, secrets
}

func TestBackupSchedules(t *testing.T) {
	const owner = "did:web:gone.test"
	d, key, ctx := serve(t, ""), newAgeKey(t), t.Context()
	s3, disk := seaweed(d.Host), t.TempDir()
	rig.Check(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=32m"))
	t.Cleanup(func() { rig.Check(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	d.Admin().Apply(coldCluster("cold", "account: '"+owner+"'") + "---\n" + coldCluster("other", ""))
	d.Admin().Kubectl("label", "cluster", "cold", api.OperatorLabel+"=true")
	instance := d.AwaitReason("cold", api.ReasonStopped).Status.Instance
	d.Berth("cluster", "revoke-owner", owner)

	// The vault's rows are random, and too many for one part of an upload.
	server, secrets := builtinVault(d)
	pool, err := server.Open(ctx, postgres.Database{Name: "cluster_" + instance + "_vault", Create: true, Connections: 1})
	rig.Check(t, err)
	_, err = pool.Exec(ctx, `CREATE TABLE kv (parent_path text, path text, key text, value bytea);
		INSERT INTO kv SELECT '/', '/logical/', n / 1000, string_agg(sha512(n::text::bytea), '') FROM generate_series(1, 90000) AS n GROUP BY n / 1000`)
	pool.Close()
	rig.Check(t, errors.Join(err, secrets.Create(ctx, "clusters/"+instance+"/vault", []byte("unseal"))))

	configure := func(schedules ...string) {
		d.Berth("config", "apply", d.File("backups: ["+strings.Join(schedules, ", ")+"]"))
	}
	await := func(schedule string, ok func(api.ScheduleStatus) bool) api.ScheduleStatus {
		t.Helper()
		return awaitSchedule(d, "cold", schedule, ok)
	}
	failing := func(words string) func(api.ScheduleStatus) bool {
		return func(s api.ScheduleStatus) bool { return strings.Contains(s.Problem, words) }
	}

	t.Log("a schedule that lists no existing cluster is an alert")
	configure(fmt.Sprintf("{name: typo, every: 1h, clusters: [colt], directory: %q}", disk))
	rig.Contains(t, d.Berth("status"), "the backup schedule typo lists colt")

	t.Log("a schedule keeps the newest backups in a directory, and leaves other files alone")
	folder := filepath.Join(disk, "cold-"+instance)
	rig.Check(t, os.Mkdir(folder, 0o700))
	for _, name := range []string{"local-notes.berth", ".local-20200101T000000.000Z.berth.1.partial"} {
		rig.Check(t, os.WriteFile(filepath.Join(folder, name), nil, 0o600))
	}
	configure(fmt.Sprintf("{name: local, every: 1s, keep: 2, clusters: [cold], directory: %q}", disk))
	first := awaitBackups(d, "cold", "local", 3)[0]

	t.Log("a full disk fails a backup, shows, and leaves the earlier ones")
	// Two backups and half of a third fit.
	rig.Eventually(t, func() error { return unix.Mount("", disk, "", unix.MS_REMOUNT, "size=14m") })
	last := await("local", failing("no space left"))
	rig.Contains(t, d.Berth("status"), "alert", "cold: the backup schedule local fails")
	rig.Contains(t, d.Admin().Kubectl("get", "--raw", "/metrics"), `berth_cluster_backup_age_seconds{name="cold",namespace="default"}`,
		`berth_cluster_backup_failing{name="cold",namespace="default",schedule="local"} 1`)
	d.Fails(d.Command(rig.Binary(), "cluster", "backup", "cold", "--to", last.Location), "no space left")

	t.Log("a schedule that is removed stops and is forgotten, and a wrong key to S3 shows")
	rig.Eventually(t, func() error { return s3.MakeBucket(ctx, "backups", minio.MakeBucketOptions{}) })
	remote := fmt.Sprintf("{name: remote, every: 1s, keep: 2, clusters: [cold], recipients: [%s], s3: {endpoint: 'http://127.0.0.1:8333', bucket: backups, prefix: pier 1, %%s}}", key.Recipient())
	configure(fmt.Sprintf(remote, "accessKey: berth, secretKey: wrong-"+s3Secret))
	await("remote", failing("signature"))
	await("local", func(s api.ScheduleStatus) bool { return s == api.ScheduleStatus{} })
	shown := d.Log() + d.Admin().Kubectl("get", "clusters", "-o", "yaml") + d.Berth("config", "check", filepath.Join(d.State, "config.json"))
	if strings.Contains(shown, s3Secret) {
		t.Errorf("the key to S3 is shown:\n%s", shown)
	}
	files, _ := filepath.Glob(filepath.Join(disk, "*", "*"))
	if len(files) != 3 || files[1] != last.Location || slices.Contains(files, first.Location) || !strings.HasSuffix(files[2], "notes.berth") {
		t.Errorf("the directory has %q, want the notes and two backups up to %s", files, last.Location)
	}

	t.Log("with the right key, the bucket has the newest backups")
	working := fmt.Sprintf(remote, "credentialsFile: "+d.File("\ufeff[default]\r\naws_access_key_id = berth\r\naws_secret_access_key = "+s3Secret+"\r\n"))
	configure(working)
	first = awaitBackups(d, "cold", "remote", 3)[0]
	configure()
	await("remote", func(s api.ScheduleStatus) bool { return s == api.ScheduleStatus{} })
	var keys []string
	for object := range s3.ListObjectsIter(ctx, "backups", minio.ListObjectsOptions{Recursive: true}) {
		rig.Check(t, object.Err)
		keys = append(keys, object.Key)
	}
	// The schedule may have been stopped between a backup and the removal of the oldest.
	if len(keys) < 2 || len(keys) > 3 || "s3://backups/"+keys[0] <= first.Location || !strings.HasPrefix(keys[0], "pier 1/cold-"+instance+"/remote-") {
		t.Fatalf("the bucket has %q, want two that follow %s", keys, first.Location)
	}
	if cold := d.Object("cold"); len(cold.Status.Members) > 0 || cold.Problem() != "" || d.Object("other").Status.Backups.LastAt != nil {
		t.Errorf("the cluster has %+v, or one that is not listed was backed up", cold.Status)
	}

	t.Log("with a volume, the bucket has the chunks of the newest backups, and no others")
	volume := diskOf(d, "cold", "data")
	rig.Check(t, errors.Join(
		os.MkdirAll(filepath.Dir(volume), 0o700), os.WriteFile(volume, nil, 0o600), os.Truncate(volume, 16<<20),
		os.WriteFile(filepath.Join(filepath.Dir(volume), "volume.json"), []byte(`{"format": 1, "name": "data", "size": 16777216, "block": true, "used": true}`), 0o600)))
	scribble(t, volume, 1<<20, 3<<20)
	configure(working)
	awaitBackups(d, "cold", "remote", 1)
	scribble(t, volume, 2<<20, 10)
	newest := awaitBackups(d, "cold", "remote", 3)[2].Location
	configure()
	await("remote", func(s api.ScheduleStatus) bool { return s == api.ScheduleStatus{} })
	copied := t.TempDir()
	for object := range s3.ListObjectsIter(ctx, "backups", minio.ListObjectsOptions{Recursive: true}) {
		rig.Check(t, errors.Join(object.Err, s3.FGetObject(ctx, "backups", object.Key, filepath.Join(copied, object.Key), minio.GetObjectOptions{})))
	}
	fetched := filepath.Join(copied, strings.TrimPrefix(newest, "s3://backups/"))
	if chunks, _ := filepath.Glob(filepath.Join(filepath.Dir(fetched), "remote.chunks", anyChunk)); len(chunks) != 3 {
		t.Errorf("the bucket has the chunks %q, want 3", chunks)
	}

	t.Log("a second appliance gets the vault and the volume, and learns that the owner was revoked")
	second := rig.NewHost(t).Serve("")
	second.Fails(second.Command(rig.Binary(), "cluster", "restore", "cold", "--from", last.Location, "--owner", "did:web:other.test"), "keeps the owner")
	second.Berth("cluster", "restore", "cold", "--from", fetched, "--identity", d.File(key.String()))
	second.BerthFails("cluster kubeconfig cold", "was revoked")
	restored := second.Object("cold").Status.Instance
	const digest = `SELECT sum(hashtext(parent_path || path || key || md5(value))) FROM kv`
	if got, want := second.Count("cluster_"+restored+"_vault", digest), d.Count("cluster_"+instance+"_vault", digest); got != want {
		t.Errorf("the vault's rows add up to %d, want %d", got, want)
	}
	if sumOf(t, diskOf(second, "cold", "data")) != sumOf(t, volume) {
		t.Error("the volume differs")
	}
	_, secrets = builtinVault(second)
	if got, err := secrets.Get(ctx, "clusters/"+restored+"/vault"); string(got) != "unseal" {
		t.Errorf("the vault's keys are %q: %v", got, err)
	}
}
