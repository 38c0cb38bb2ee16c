//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kballard/go-shellquote"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// A vaultUser is a cluster's owner with the stock client.
type vaultUser struct {
	*rig.Cluster
	program string
	env     []string
}

// signIn gets a new certificate.
func (u *vaultUser) signIn() {
	words, err := shellquote.Split(u.Berth("cluster", "vault", u.Name, "--dir", filepath.Join(u.T.TempDir(), "it's mine")))
	rig.Check(u.T, err)
	u.env = nil
	for _, word := range words {
		if setting, ok := strings.CutPrefix(word, "BAO_"); ok {
			u.env = append(u.env, word, "VAULT_"+setting)
		}
	}
}

func (u *vaultUser) command(args ...string) *exec.Cmd {
	cmd := u.Command(u.program, args...)
	cmd.Env = append(cmd.Env, u.env...)
	return cmd
}

func (u *vaultUser) bao(args ...string) string {
	u.T.Helper()
	return u.Output(u.command(args...))
}

// awaitVault waits for a reason of the VaultReady condition, and returns the server's process id.
func (u *vaultUser) awaitVault(reason, message string) (pid int) {
	u.T.Helper()
	rig.Eventually(u.T, func() error {
		cluster := u.Object(u.Name)
		if found := cluster.Condition(api.ConditionVaultReady); found.Reason != reason || !strings.Contains(found.Message, message) {
			return fmt.Errorf("the vault is at %+v, want %s: %s", found, reason, message)
		}
		pid = 0
		for _, member := range cluster.Status.Members {
			if member.Name == "openbao" {
				pid = int(member.PID)
			}
		}
		return nil
	})
	return pid
}

// awaitSecret waits until a Secret holds exactly these values, or with nil until it is gone.
func (u *vaultUser) awaitSecret(name string, want map[string]string) {
	u.T.Helper()
	secrets := u.Client().CoreV1().Secrets("default")
	rig.Eventually(u.T, func() error {
		secret, err := secrets.Get(u.T.Context(), name, metav1.GetOptions{})
		if want == nil && strings.Contains(fmt.Sprint(err), "not found") {
			return nil
		} else if err != nil {
			return fmt.Errorf("%w\n%s", err, u.Kubectl("get", "externalsecrets", "-o", "wide"))
		}
		if !maps.EqualFunc(secret.Data, want, func(got []byte, want string) bool { return string(got) == want }) {
			return fmt.Errorf("the Secret %s has %q, want %q\n%s", name, secret.Data, want, u.Kubectl("get", "externalsecrets", "-o", "wide"))
		}
		return nil
	})
}

func (u *vaultUser) awaitStatus(name, reason, message string) {
	u.T.Helper()
	rig.Eventually(u.T, func() error {
		var conditions []metav1.Condition
		text := u.Kubectl("get", "externalsecret", name, "-o", "jsonpath={.status.conditions}")
		if json.Unmarshal([]byte(text), &conditions) != nil || conditions[0].Reason != reason || !strings.Contains(conditions[0].Message, message) {
			return fmt.Errorf("%s is at %s, want %s: %s", name, text, reason, message)
		}
		return nil
	})
}

// follows changes the password in the vault, and waits for its Secret.
func (u *vaultUser) follows(password string) {
	u.T.Helper()
	u.bao("kv", "put", "secret/shop/db", "user=shop", "password="+password)
	u.awaitSecret("db", map[string]string{"password": password})
}

func externalSecret(name, spec string) string {
	return fmt.Sprintf("---\n{apiVersion: external-secrets.io/v1, kind: ExternalSecret, metadata: {name: %s}, "+
		"spec: {secretStoreRef: {kind: ClusterSecretStore, name: openbao}, %s}}\n", name, spec)
}

func execute(d *rig.Daemon, database, statements string) {
	conn := d.Database(database)
	defer conn.Close(d.T.Context())
	_, err := conn.Exec(d.T.Context(), statements)
	rig.Check(d.T, err)
}

func TestVault(t *testing.T) {
	const owner, password = "did:plc:vaultowner", "data: [{secretKey: password, remoteRef: {key: shop/db, property: password}}]"
	d := serve(t, "vault: {program: /nowhere/bao}")
	own := "berth_" + d.Status.Appliance

	t.Log("without the program the cluster serves, and says how to supply it")
	d.BerthFails("cluster create demo --vault --wait --owner "+owner, "is Ready, but", "vault.program")
	u := &vaultUser{Cluster: d.Reach("demo"), program: rig.BaoProgram(t)}
	u.Kubectl("create", "secret", "generic", "shared", "--from-literal=mine=kept")
	rig.Contains(t, d.Berth("status"), "vault.program")
	rig.Contains(t, d.Fails(d.Command(rig.Binary(), "doctor")).Stdout, "openbao", "vault.program")
	first := d.Object("demo")
	database := "cluster_" + first.Status.Instance + "_vault"

	t.Log("a daemon that ends between the initialisation and storing the keys strands nothing")
	execute(d, own, `CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'the injected fault'; END$$;
		CREATE TRIGGER refuse BEFORE UPDATE ON secrets FOR EACH ROW EXECUTE FUNCTION refuse()`)
	d.Berth("config", "apply", d.File(fmt.Sprintf("vault: {program: %q}", u.program)))
	u.awaitVault(api.ReasonVaultFailed, "the injected fault")
	d.Kill()
	execute(d, own, `DROP TRIGGER refuse ON secrets`)
	d = d.Serve("")
	pid := u.awaitVault(api.ReasonVaultServing, "")
	checkConfinedLike(t, pid, rig.PIDs(first)[0])
	u.Kubectl("wait", "--for=condition=Ready", "clustersecretstore/openbao")

	t.Log("values appear as Secrets")
	u.signIn()
	u.bao("kv", "put", "secret/shop/db", "user=shop", "password=the-first-value")
	u.Apply(externalSecret("db", password) +
		externalSecret("once", "refreshPolicy: CreatedOnce, "+password) +
		externalSecret("all", "dataFrom: [{extract: {key: shop/db}}], target: {name: shared, creationPolicy: Merge}") +
		externalSecret("rival", "target: {name: once}, data: [{secretKey: a, remoteRef: {key: late, property: a}}]") +
		externalSecret("late", `dataFrom: [{find: {name: {regexp: ^late$}}}], target: {deletionPolicy: Delete, template: {data: {url: "x://{{ (fromJson .late).a }}"}}}`) +
		externalSecret("odd", "dataFrom: [{sourceRef: {generatorRef: {kind: Password, name: p}}}]"))
	u.awaitSecret("db", map[string]string{"password": "the-first-value"})
	u.awaitSecret("shared", map[string]string{"mine": "kept", "user": "shop", "password": "the-first-value"})
	u.awaitStatus("once", "SecretSynced", "")
	u.awaitStatus("rival", "SecretSyncedError", `"secret/late" is not in the vault`)
	u.awaitStatus("odd", "Unsupported", "spec.dataFrom[0].sourceRef")
	u.bao("kv", "put", "secret/late", "a=b")
	u.awaitSecret("late", map[string]string{"url": "x://b"})
	u.awaitStatus("rival", "SecretSyncedError", "belongs to the ExternalSecret once")
	u.Apply(externalSecret("strict", "target: {deletionPolicy: Delete}, data: [{secretKey: a, remoteRef: {key: late, property: a}}]"))
	u.awaitSecret("strict", map[string]string{"a": "b"})
	u.bao("kv", "put", "secret/late", "other=c")
	u.awaitStatus("strict", "SecretSyncedError", `the property "a"`)
	u.awaitSecret("strict", map[string]string{"a": "b"})
	u.bao("kv", "delete", "secret/late")
	u.awaitSecret("strict", nil)
	u.awaitSecret("late", nil)

	t.Log("they follow a change, and undo an edit")
	u.follows("two")
	u.Kubectl("patch", "secret", "db", "-p", `{"stringData": {"password": "edited"}}`)
	u.awaitSecret("db", map[string]string{"password": "two"})

	t.Log("after the vault is killed")
	rig.Check(t, syscall.Kill(pid, syscall.SIGKILL))
	rig.Eventually(t, func() error {
		if now := u.awaitVault(api.ReasonVaultServing, ""); now == pid {
			return fmt.Errorf("the vault is still process %d", pid)
		}
		return nil
	})
	pid = u.awaitVault(api.ReasonVaultServing, "")
	u.follows("three")

	t.Log("after the daemon is killed or executed again, and PostgreSQL restarts, with the same process")
	d.Kill()
	d = d.Serve("")
	u.follows("four")
	d.Reexecute()
	u.follows("five")
	d.EndPostgres(syscall.SIGINT)
	rig.Eventually(t, func() error {
		if result := u.Run(u.command("kv", "put", "secret/shop/db", "password=six")); result.Code != 0 {
			return fmt.Errorf("the write fails: %s", result.Stderr)
		}
		return nil
	})
	u.awaitSecret("shared", map[string]string{"mine": "kept", "password": "six"})
	if now := u.awaitVault(api.ReasonVaultServing, ""); now != pid || rig.PIDs(d.Object("demo"))[0] != rig.PIDs(first)[0] {
		t.Errorf("the members are %v, and were %v with the vault %d", rig.PIDs(d.Object("demo")), rig.PIDs(first), pid)
	}

	t.Log("after sleep, from which the client wakes it")
	d.Berth("cluster", "sleep", "demo")
	if d.Group().Child(first.Status.Instance).Populated() {
		t.Error("the sleeping cluster has processes")
	}
	u.follows("seven")
	u.awaitSecret("once", map[string]string{"password": "the-first-value"})

	t.Log("the owner has the secrets engine, within limits, and nobody else has anything")
	u.Fails(u.command("operator", "seal"), "only the KV mount")
	u.Fails(u.command("kv", "put", "secret/big", "value=@"+u.File(strings.Repeat("x", 1<<20))), "at most 1 MiB")
	token := withToken(u.Cluster, strings.TrimSpace(u.Kubectl("create", "token", "default")))
	if body, err := token.RESTClient().Get().AbsPath("/v1/secret/data/shop/db").DoRaw(t.Context()); err == nil || !strings.Contains(string(body), "permission denied") {
		t.Errorf("a ServiceAccount gets %s, %v", body, err)
	}
	issued := credentials(d, "demo")
	d.Berth("cluster", "revoke", "demo", issued[len(issued)-1].Serial)
	u.Fails(u.command("kv", "get", "secret/shop/db"), "kubeconfig was revoked")
	u.signIn()
	rig.Contains(t, u.bao("kv", "get", "-field=password", "-version=1", "secret/shop/db"), "the-first-value")
	log := d.Berth("cluster", "logs", "demo", "vault")
	if rig.Contains(t, log, "unsealed"); strings.Contains(log+d.Log(), "the-first-value") {
		t.Errorf("a value is in a log:\n%s", log)
	}

	t.Log("a revoked owner's vault stops and keeps its data, and a deleted cluster's is gone")
	d.Berth("cluster", "revoke-owner", owner)
	u.Fails(u.command("kv", "get", "secret/shop/db"), "owner was revoked")
	stored := func() (databases, secrets int) {
		return d.Count("postgres", `SELECT count(*) FROM pg_database WHERE datname = $1`, database),
			d.Count(own, `SELECT count(*) FROM secrets WHERE path = $1`, "clusters/"+first.Status.Instance+"/vault")
	}
	u.awaitVault("", "")
	if databases, secrets := stored(); databases != 1 || secrets != 1 || len(rig.PIDs(d.Object("demo"))) != 3 {
		t.Errorf("there are %d databases, %d secrets and the members %v", databases, secrets, rig.PIDs(d.Object("demo")))
	}
	d.Berth("cluster", "delete", "demo", "--wait")
	if databases, secrets := stored(); databases+secrets != 0 {
		t.Errorf("%d databases and %d secrets are left", databases, secrets)
	}
}

// checkConfinedLike compares a process's user, capabilities, cgroup and network with a member's.
func checkConfinedLike(t *testing.T, pid, member int) {
	t.Helper()
	describe := func(pid int) (text string) {
		dir := fmt.Sprint("/proc/", pid)
		status, err := os.ReadFile(dir + "/status")
		rig.Check(t, err)
		for line := range strings.Lines(string(status)) {
			if strings.HasPrefix(line, "Uid:") || strings.HasPrefix(line, "Cap") || strings.HasPrefix(line, "NoNewPrivs:") {
				text += line
			}
		}
		groups, err := os.ReadFile(dir + "/cgroup")
		rig.Check(t, err)
		network, err := os.Readlink(dir + "/ns/net")
		rig.Check(t, err)
		return text + string(groups) + network
	}
	if got, want := describe(pid), describe(member); got != want {
		t.Errorf("the vault runs with\n%s\nand a member with\n%s", got, want)
	}
}
