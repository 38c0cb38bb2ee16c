package bench

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	rbac "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

// A stock is a control plane with default settings on a host of its own. Its keys are made beforehand, and it has Berth's audit policy.
type stock struct {
	*rig.Host
	ca        *pki.Pair
	apiServer *exec.Cmd
	running   []*exec.Cmd
	flags     []string
	// admin is exempt from roles and from fairness, and user is not, like a Berth cluster's owner.
	admin, user *rest.Config
}

func newStock(b *testing.B) *stock {
	ca, err := pki.NewCA("stock")
	rig.Check(b, err)
	serving, err := ca.Issue(pki.Leaf{Name: "stock", Hosts: []string{"127.0.0.1"}, NotAfter: pki.Forever()})
	rig.Check(b, err)
	policy, err := filepath.Abs("../../components/kube/audit-policy.yaml")
	rig.Check(b, err)
	s := &stock{Host: rig.NewHost(b), ca: ca}
	b.Cleanup(s.stop)
	pair, keys := s.File(string(serving.PEM())), s.File(string(pki.KeyPEM(ca.Key)))
	s.flags = []string{
		"--tls-cert-file=" + pair, "--tls-private-key-file=" + pair,
		"--etcd-servers=http://127.0.0.1:2379", "--client-ca-file=" + s.File(string(ca.CertPEM())), "--authorization-mode=Node,RBAC",
		"--service-account-key-file=" + keys, "--service-account-signing-key-file=" + keys, "--service-account-issuer=https://stock",
		"--advertise-address=198.18.0.1", "--audit-policy-file=" + policy, "--audit-log-path=" + s.File(""),
	}
	s.admin, s.user = s.client(s.kubeconfig("admin", "system:masters")), s.client(s.kubeconfig("user"))
	return s
}

func (s *stock) kubeconfig(name string, groups ...string) string {
	pair, err := s.ca.Issue(pki.Leaf{Name: name, Groups: groups, NotAfter: pki.Forever()})
	rig.Check(s.T, err)
	text, err := pki.Kubeconfig{Name: name, Server: "https://127.0.0.1:6443", ServerCA: s.ca, Client: pair}.Marshal()
	rig.Check(s.T, err)
	return s.File(string(text))
}

func (s *stock) client(kubeconfig string) *rest.Config {
	cfg, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	rig.Check(s.T, err)
	cfg.Dial, cfg.QPS = s.Dial, -1
	return cfg
}

func (s *stock) run(program string, args ...string) *exec.Cmd {
	cmd := s.Command(program, args...)
	s.Start(cmd)
	s.running = append(s.running, cmd)
	return cmd
}

func (s *stock) stop() {
	for _, cmd := range s.running {
		end(cmd)
	}
}

// end may be called again, so its errors mean nothing.
func end(cmd *exec.Cmd) { _, _ = cmd.Process.Kill(), cmd.Wait() }

// await asks every 20 ms.
func await(t testing.TB, ask func(context.Context) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	defer cancel()
	for err := ask(ctx); err != nil; err = ask(ctx) {
		if time.Sleep(20 * time.Millisecond); ctx.Err() != nil {
			t.Fatal(err)
		}
	}
}

func (s *stock) onEtcd() *stock {
	s.run(rig.StockProgram("etcd"), "--data-dir", filepath.Join(s.T.TempDir(), "etcd"))
	client := http.Client{Transport: &http.Transport{DialContext: s.Dial}}
	await(s.T, func(context.Context) error {
		answer, err := client.Get("http://127.0.0.1:2379/health")
		if err == nil && answer.Body.Close() == nil && answer.StatusCode != http.StatusOK {
			err = fmt.Errorf("etcd answers %s", answer.Status)
		}
		return err
	})
	return s
}

// onKine takes the PostgreSQL of a daemon, so that both stores have the same server and settings.
func (s *stock) onKine(d *rig.Daemon) *stock {
	password, err := os.ReadFile(filepath.Join(d.State, "postgres", "password"))
	rig.Check(s.T, err)
	s.Env = append(s.Env, "PGPASSWORD="+string(password))
	s.run("kine", "--listen-address=127.0.0.1:2379", "--endpoint=postgres://postgres@/stock?host=/run/berth/"+d.Status.Appliance+"/postgres")
	await(s.T, func(ctx context.Context) error {
		conn, err := s.Dial(ctx, "tcp", "127.0.0.1:2379")
		if err == nil {
			conn.Close()
		}
		return err
	})
	return s
}

// start returns the seconds until the apiserver is ready.
func (s *stock) start() float64 {
	client := kubernetes.NewForConfigOrDie(s.admin)
	seconds := rig.Seconds(func() {
		s.apiServer = s.run(rig.StockProgram("kube-apiserver"), s.flags...)
		await(s.T, func(ctx context.Context) error {
			return client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
		})
	})
	_, err := client.RbacV1().ClusterRoleBindings().Create(s.T.Context(), &rbac.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: "user"}, RoleRef: rbac.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects: []rbac.Subject{{Kind: rbac.UserKind, Name: "user"}},
	}, metav1.CreateOptions{})
	rig.Check(s.T, err)
	await(s.T, func(ctx context.Context) error { return create(ctx, configMaps(s.user), "first") })
	return seconds
}

// restart returns the seconds until the next apiserver gives its user a first answer, ready or not.
func (s *stock) restart() float64 {
	end(s.apiServer)
	client := kubernetes.NewForConfigOrDie(s.user).CoreV1().RESTClient()
	return rig.Seconds(func() {
		s.apiServer = s.run(rig.StockProgram("kube-apiserver"), s.flags...)
		await(s.T, func(ctx context.Context) error {
			return client.Get().Namespace("default").Resource("configmaps").Name("first").MaxRetries(0).Do(ctx).Error()
		})
	})
}

func (s *stock) startControllers() {
	flags := []string{s.flags[0], s.flags[1], "--kubeconfig=" + s.kubeconfig("member", "system:masters")}
	s.run(rig.StockProgram("kube-controller-manager"), append(flags, "--flex-volume-plugin-dir="+s.T.TempDir())...)
	s.run(rig.StockProgram("kube-scheduler"), flags...)
}

func (s *stock) pids() (all []int) {
	for _, cmd := range s.running {
		all = append(all, cmd.Process.Pid)
	}
	return all
}
