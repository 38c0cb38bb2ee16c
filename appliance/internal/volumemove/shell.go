package volumemove

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	core "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
)

// maxText bounds what is kept of a script's answer or of its errors, since a node may be a stranger's.
const maxText = 1 << 10

// A shell runs scripts in one pod.
type shell struct {
	config    *rest.Config
	client    kubernetes.Interface
	pod, node string
}

// run takes anything on the script's standard error for a failure, since tar only warns of an attribute that it cannot set.
// A script without input is kept alive until all its output has arrived, of which containerd 1.7 would drop the end.
func (s *shell) run(ctx context.Context, script string, input io.Reader, output io.Writer) error {
	if input == nil {
		held, release := io.Pipe()
		defer release.Close()
		marker := rand.Text()
		script = fmt.Sprintf("(%s) </dev/null; status=$?; printf %s; read -r _; exit $status", script, marker)
		input, output = held, &untilMarker{to: output, marker: []byte(marker), reached: release}
	}
	url := s.client.CoreV1().RESTClient().Post().Namespace(workNamespace).Resource("pods").Name(s.pod).SubResource("exec").
		VersionedParams(&core.PodExecOptions{Command: []string{"/bin/bash", "-o", "pipefail", "-c", script}, Stdin: true, Stdout: true, Stderr: true}, scheme.ParameterCodec).URL()
	executor, err := remotecommand.NewSPDYExecutor(s.config, http.MethodPost, url)
	if err != nil {
		return err
	}
	complaints := new(firstBytes)
	err = executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: input, Stdout: output, Stderr: complaints})
	// A connection that breaks looks like a script that has succeeded.
	switch marked, isMarked := output.(*untilMarker); {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case complaints.Len() > 0:
		err = errors.New(strings.Join(strings.Fields(complaints.String()), " "))
	case err == nil && isMarked && !marked.done:
		err = errors.New("the connection broke")
	}
	if err != nil {
		return fmt.Errorf("on node %s: %w", s.node, err)
	}
	return nil
}

// ask returns a script's short output.
func (s *shell) ask(ctx context.Context, script string) (string, error) {
	answer := new(firstBytes)
	if err := s.run(ctx, script, nil, answer); err != nil {
		return "", err
	}
	return answer.String(), nil
}

func (s *shell) checkPrograms(ctx context.Context) error {
	versions, err := s.ask(ctx, "tar --version | sed -n 1p && find --version | sed -n 1p")
	if err == nil && strings.Count(versions, "GNU") < 2 {
		err = fmt.Errorf("node %s has %q", s.node, versions)
	}
	if err != nil {
		return fmt.Errorf("try the machine's bash, GNU tar and GNU find, which a move needs under /usr or /bin: %w", err)
	}
	return nil
}

// firstBytes keeps the first maxText bytes that are written to it.
type firstBytes struct{ strings.Builder }

func (f *firstBytes) Write(data []byte) (int, error) {
	f.Builder.Write(data[:min(len(data), maxText-f.Len())])
	return len(data), nil
}

// untilMarker passes a stream on without the marker at its end, and closes reached when that has come or nothing more can.
type untilMarker struct {
	to      io.Writer
	marker  []byte
	reached io.Closer
	held    []byte
	done    bool
}

func (u *untilMarker) Write(data []byte) (int, error) {
	u.held = append(u.held, data...)
	if safe := len(u.held) - len(u.marker); safe > 0 {
		if _, err := u.to.Write(u.held[:safe]); err != nil {
			return 0, errors.Join(err, u.reached.Close())
		}
		u.held = append(u.held[:0], u.held[safe:]...)
	}
	if u.done = bytes.Equal(u.held, u.marker); u.done {
		return len(data), u.reached.Close()
	}
	return len(data), nil
}
