//go:build linux

package podnet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/internal/accept"
)

const (
	admissionSocket  = "admission.sock"
	admissionTimeout = 30 * time.Second
)

// An admission is the CNI plugin's request to the agent, before it connects a pod.
type admission struct {
	Namespace string     `json:"namespace"`
	Name      string     `json:"name"`
	UID       types.UID  `json:"uid"`
	Address   netip.Addr `json:"address"`
}

type admissionResult struct {
	Error string `json:"error,omitempty"`
}

// serveAdmissions takes one request on each connection, until ctx ends. Only root can enter dir.
func serveAdmissions(ctx context.Context, dir string, admit func(context.Context, admission) error) error {
	path := filepath.Join(dir, admissionSocket)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700), os.RemoveAll(path)); err != nil {
		return fmt.Errorf("prepare the directory of the CNI plugin's socket: %w", err)
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return fmt.Errorf("open the CNI plugin's socket: %w", err)
	}
	// By the time that it is closed, the path may be a successor's.
	listener.SetUnlinkOnClose(false)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	go accept.Each(listener, func(conn net.Conn) {
		go func() {
			defer conn.Close()
			ctx, cancel := context.WithTimeout(ctx, admissionTimeout)
			defer cancel()
			var pod admission
			var result admissionResult
			err := json.NewDecoder(conn).Decode(&pod)
			if err == nil {
				err = admit(ctx, pod)
			}
			if err != nil {
				result.Error = err.Error()
			}
			_ = json.NewEncoder(conn).Encode(result) // a plugin that is gone connects no pod
		}()
	})
	return nil
}

func (a admission) request(dir string) error {
	conn, err := net.Dial("unix", filepath.Join(dir, admissionSocket))
	if err != nil {
		return fmt.Errorf("the node's agent does not enforce NetworkPolicy yet: %w", err)
	}
	defer conn.Close()
	var result admissionResult
	if err := errors.Join(conn.SetDeadline(time.Now().Add(2*admissionTimeout)), json.NewEncoder(conn).Encode(a), json.NewDecoder(conn).Decode(&result)); err != nil {
		return fmt.Errorf("ask the node's agent to enforce NetworkPolicy: %w", err)
	}
	if result.Error != "" {
		return fmt.Errorf("enforce NetworkPolicy: %s", result.Error)
	}
	return nil
}
