package userdata

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"go.yaml.in/yaml/v3"
)

// Go can neither stop a goroutine nor survive a full stack or heap, and PID 1 renders templates. So they are rendered
// in a second process of the same program, which ends itself past these limits. They hold for all templates of one file.
const (
	maxRenderTime   = 3 * time.Second
	maxRenderMemory = 128 << 20
	// answerTimeout is for a process that hangs. It leaves a slow machine time to start one.
	answerTimeout = time.Minute
	// rendererName is the process's first argument.
	rendererName = "berth-template-renderer"
)

var (
	errRenderTime   = fmt.Errorf("rendering takes more than %v: use fewer or shorter loops", maxRenderTime)
	errRenderMemory = fmt.Errorf("rendering takes more than %d MiB of memory: build smaller values", maxRenderMemory>>20)
)

type renderRequest struct {
	Source string
	// Variables are in YAML, which unlike JSON keeps whole numbers whole.
	Variables []byte
}

type renderAnswer struct {
	Text    []byte
	Failure string
}

// The role is chosen here and not in main, so that it works in every program that reads a configuration.
func init() {
	if len(os.Args) == 1 && os.Args[0] == rendererName {
		serveRenders(os.Stdin, os.Stdout)
		os.Exit(0)
	}
}

// A renderer starts its process for the first template.
type renderer struct {
	cmd      *exec.Cmd
	input    io.Closer
	requests *gob.Encoder
	answers  *gob.Decoder
}

func (r *renderer) start() error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	// With two threads, the limits are watched while a template runs.
	cmd := &exec.Cmd{Path: program, Args: []string{rendererName}, Env: []string{"GOMAXPROCS=2", "GOTRACEBACK=none"}}
	input, errIn := cmd.StdinPipe()
	output, errOut := cmd.StdoutPipe()
	if err := errors.Join(errIn, errOut); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	r.cmd, r.input, r.requests, r.answers = cmd, input, gob.NewEncoder(input), gob.NewDecoder(output)
	return nil
}

func (r *renderer) render(source string, variables map[string]any) ([]byte, error) {
	encoded, err := yaml.Marshal(variables)
	if err == nil && r.cmd == nil {
		err = r.start()
	}
	if err != nil {
		return nil, fmt.Errorf("start the process that renders it: %w", err)
	}
	process := r.cmd.Process
	deadline := time.AfterFunc(answerTimeout, func() { _ = process.Kill() })
	var answer renderAnswer
	if err = r.requests.Encode(renderRequest{source, encoded}); err == nil {
		err = r.answers.Decode(&answer)
	}
	switch inTime := deadline.Stop(); {
	case err != nil && inTime:
		// The process recovers from panics, so it ends without an answer only when the kernel refuses it memory.
		// Its last words do not tell: Go's collector then sometimes dies of a segmentation fault.
		r.close()
		return nil, errRenderMemory
	case err != nil:
		r.close()
		return nil, fmt.Errorf("the process that renders it gave no answer in %v: %w", answerTimeout, err)
	case answer.Failure != "":
		return nil, errors.New(answer.Failure)
	}
	return answer.Text, nil
}

func (r *renderer) close() {
	if r.cmd != nil {
		// The exit status is not needed, and in PID 1 the reaper may have taken it.
		_, _ = r.input.Close(), r.cmd.Wait()
		r.cmd = nil
	}
}

// serveRenders returns after a failure, and as soon as its input ends, so that it never outlives its parent.
func serveRenders(input io.Reader, output io.Writer) {
	debug.SetMemoryLimit(maxRenderMemory / 2) // so that garbage does not count
	_ = limitMemory(maxRenderMemory * 3 / 2)  // without /proc, the check in renderWithin is the only one
	requests := make(chan renderRequest)
	go func() {
		for decoder := gob.NewDecoder(input); ; {
			var request renderRequest
			if decoder.Decode(&request) != nil {
				os.Exit(0)
			}
			requests <- request
		}
	}()
	for answers, left := gob.NewEncoder(output), maxRenderTime; ; {
		request := <-requests
		started := time.Now()
		answer := renderWithin(left, request)
		if left -= time.Since(started); answers.Encode(answer) != nil || answer.Failure != "" {
			return
		}
	}
}

// renderWithin leaves a template that is past a limit running, so the process must end after a failure.
func renderWithin(limit time.Duration, request renderRequest) renderAnswer {
	done := make(chan renderAnswer, 1)
	go func() {
		var answer renderAnswer
		var variables map[string]any
		err := yaml.Unmarshal(request.Variables, &variables)
		if err == nil {
			answer.Text, err = render(request.Source, variables)
		}
		if err != nil {
			answer.Failure = err.Error()
		}
		done <- answer
	}()
	used := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	for timeout, tick := time.After(limit), time.Tick(time.Millisecond); ; {
		select {
		case answer := <-done:
			return answer
		case <-timeout:
			return renderAnswer{Failure: errRenderTime.Error()}
		case <-tick:
			if metrics.Read(used); used[0].Value.Uint64()+used[1].Value.Uint64() > maxRenderMemory {
				return renderAnswer{Failure: errRenderMemory.Error()}
			}
		}
	}
}
