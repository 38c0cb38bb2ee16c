//go:build linux

package rig

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	rbac "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/components/pki"
)

// A Stock is a control plane with default settings on a host of its own. Its keys are made beforehand, and it has Berth's audit policy.
type Stock struct {
	*Host
	ca        *pki.Pair
	apiServer *exec.Cmd
	running   []*exec.Cmd
	flags     []string
	// admin is exempt from roles and from fairness, and User is not, like a Berth cluster's owner.
	admin, User *rest.Config
}

// NewStock starts nothing. The programs must have been linked by tests/bench/peers.
func NewStock(t testing.TB) *Stock {
	ca, err := pki.NewCA("stock")
	Check(t, err)
	serving, err := ca.Issue(pki.Leaf{Name: "stock", Hosts: []string{"127.0.0.1"}, NotAfter: pki.Forever()})
	Check(t, err)
	policy, err := filepath.Abs("../../components/kube/audit-policy.yaml")
	Check(t, err)
	s := &Stock{Host: NewHost(t), ca: ca}
	t.Cleanup(s.Stop)
	pair, keys := s.File(string(serving.PEM())), s.File(string(pki.KeyPEM(ca.Key)))
	s.flags = []string{
		"--tls-cert-file=" + pair, "--tls-private-key-file=" + pair,
		"--etcd-servers=http://127.0.0.1:2379", "--client-ca-file=" + s.File(string(ca.CertPEM())), "--authorization-mode=Node,RBAC",
		"--service-account-key-file=" + keys, "--service-account-signing-key-file=" + keys, "--service-account-issuer=https://stock",
		"--advertise-address=198.18.0.1", "--audit-policy-file=" + policy, "--audit-log-path=" + s.File(""),
	}
	s.admin, s.User = s.client(s.kubeconfig("admin", "system:masters")), s.client(s.kubeconfig("user"))
	return s
}

func (s *Stock) kubeconfig(name string, groups ...string) string {
	pair, err := s.ca.Issue(pki.Leaf{Name: name, Groups: groups, NotAfter: pki.Forever()})
	Check(s.T, err)
	text, err := pki.Kubeconfig{Name: name, Server: "https://127.0.0.1:6443", ServerCA: s.ca, Client: pair}.Marshal()
	Check(s.T, err)
	return s.File(string(text))
}

func (s *Stock) client(kubeconfig string) *rest.Config {
	cfg, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	Check(s.T, err)
	cfg.Dial, cfg.QPS = s.Dial, -1
	return cfg
}

func (s *Stock) run(program string, args ...string) *exec.Cmd {
	cmd := s.Command(program, args...)
	s.Start(cmd)
	s.running = append(s.running, cmd)
	return cmd
}

// Stop ends all of its processes.
func (s *Stock) Stop() {
	for _, cmd := range s.running {
		killAndWait(cmd)
	}
}

// killAndWait may be called again, so its errors mean nothing.
func killAndWait(cmd *exec.Cmd) { _, _ = cmd.Process.Kill(), cmd.Wait() }

// Poll asks every 20 ms, which is often enough to time what it waits for.
func Poll(t testing.TB, ask func(context.Context) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	defer cancel()
	for err := ask(ctx); err != nil; err = ask(ctx) {
		if time.Sleep(20 * time.Millisecond); ctx.Err() != nil {
			t.Fatal(err)
		}
	}
}

// OnEtcd starts its store.
func (s *Stock) OnEtcd() *Stock {
	s.run(StockProgram("etcd"), "--data-dir", filepath.Join(s.T.TempDir(), "etcd"))
	client := http.Client{Transport: &http.Transport{DialContext: s.Dial}}
	Poll(s.T, func(context.Context) error {
		answer, err := client.Get("http://127.0.0.1:2379/health")
		if err == nil && answer.Body.Close() == nil && answer.StatusCode != http.StatusOK {
			err = fmt.Errorf("etcd answers %s", answer.Status)
		}
		return err
	})
	return s
}

// OnKine takes the PostgreSQL of a daemon, so that both stores have the same server and settings.
func (s *Stock) OnKine(d *Daemon) *Stock {
	password, err := os.ReadFile(filepath.Join(d.State, "postgres", "password"))
	Check(s.T, err)
	s.Env = append(s.Env, "PGPASSWORD="+string(password))
	s.run("kine", "--listen-address=127.0.0.1:2379", "--endpoint=postgres://postgres@/stock?host=/run/berth/"+d.Status.Appliance+"/postgres")
	Poll(s.T, func(ctx context.Context) error {
		conn, err := s.Dial(ctx, "tcp", "127.0.0.1:2379")
		if err == nil {
			conn.Close()
		}
		return err
	})
	return s
}

// StartAPIServer returns the seconds until the apiserver is ready.
func (s *Stock) StartAPIServer() float64 {
	client := kubernetes.NewForConfigOrDie(s.admin)
	seconds := Seconds(func() {
		s.apiServer = s.run(StockProgram("kube-apiserver"), s.flags...)
		Poll(s.T, func(ctx context.Context) error {
			return client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
		})
	})
	_, err := client.RbacV1().ClusterRoleBindings().Create(s.T.Context(), &rbac.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: "user"}, RoleRef: rbac.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects: []rbac.Subject{{Kind: rbac.UserKind, Name: "user"}},
	}, metav1.CreateOptions{})
	Check(s.T, err)
	Poll(s.T, func(ctx context.Context) error {
		_, err := kubernetes.NewForConfigOrDie(s.User).CoreV1().ConfigMaps("default").Create(ctx, &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "first"}}, metav1.CreateOptions{})
		return err
	})
	return seconds
}

// RestartAPIServer returns the seconds until the next apiserver gives its user a first answer, ready or not.
func (s *Stock) RestartAPIServer() float64 {
	killAndWait(s.apiServer)
	client := kubernetes.NewForConfigOrDie(s.User).CoreV1().RESTClient()
	return Seconds(func() {
		s.apiServer = s.run(StockProgram("kube-apiserver"), s.flags...)
		Poll(s.T, func(ctx context.Context) error {
			return client.Get().Namespace("default").Resource("configmaps").Name("first").MaxRetries(0).Do(ctx).Error()
		})
	})
}

// StartControllers starts the controller-manager and the scheduler.
func (s *Stock) StartControllers() {
	flags := []string{s.flags[0], s.flags[1], "--kubeconfig=" + s.kubeconfig("member", "system:masters")}
	s.run(StockProgram("kube-controller-manager"), append(flags, "--flex-volume-plugin-dir="+s.T.TempDir())...)
	s.run(StockProgram("kube-scheduler"), flags...)
}

// PIDs has those of all that it has started.
func (s *Stock) PIDs() (all []int) {
	for _, cmd := range s.running {
		all = append(all, cmd.Process.Pid)
	}
	return all
}
