// Mooncake's Transfer Engine, called through the C++ functions that its Python module exports.
//
// Its Python API needs the GIL for each batch, and spins on a core until the batch ends. These
// functions need neither. Their types are not a stable interface, so ../../transports/nic.py uses
// this class only with the releases that it lists.
#pragma once

#include <dlfcn.h>

#include "../runtime/blocking_calls.h"
#include "nic.h"

namespace kvpool {

// The functions of mooncake::TransferEngine, and the types that they take.
class MooncakeApi {
 public:
  // Each request starts with these fields. The rest differ from release to release.
  struct RequestHead {
    uint64_t is_write, local, peer, remote, size;
  };

  // mooncake::Status. Like it, this has a destructor, so that it is returned in the same way.
  struct Status {
    uint16_t code = 0;
    const char* message = nullptr;
    Status(const Status&) = delete;
    ~Status() { delete[] message; }
  };

  // mooncake::Transport::TransferStatus, the progress of one piece.
  struct PieceStatus {
    enum { kWaiting, kPending, kInvalid, kCancelled, kCompleted, kTimeout, kFailed } state;
    uint64_t moved_bytes;
  };

  // `module_path` is the extension module that is loaded, and `transfer_engine` its
  // get_engine_ptr().
  MooncakeApi(const std::string& module_path, void* transfer_engine)
      : transfer_engine(transfer_engine) {
    void* module = dlopen(module_path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!module) throw std::runtime_error(module_path + " is not loaded");
    auto find = [&]<class Function>(Function& function, const std::string& suffix) {
      const std::string name = "_ZN8mooncake14TransferEngine" + suffix;
      function = reinterpret_cast<Function>(dlsym(module, name.c_str()));
      if (!function) throw std::runtime_error(module_path + " does not export " + name);
    };
    find(open_segment, "11openSegmentERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
    find(allocate_batch, "15allocateBatchIDEm");
    find(submit, "14submitTransferEmRKSt6vectorINS_9Transport15TransferRequestESaIS3_EE");
    find(get_status, "17getTransferStatusEmmRNS_9Transport14TransferStatusE");
    find(free_batch, "11freeBatchIDEm");
  }

  void* const transfer_engine;
  int64_t (*open_segment)(void*, const std::string& peer);  // Negative if it fails.
  uint64_t (*allocate_batch)(void*, size_t piece_count);
  // A std::vector is three pointers, whatever its elements are.
  Status (*submit)(void*, uint64_t batch, const std::vector<uint8_t>& requests);
  Status (*get_status)(void*, uint64_t batch, size_t piece, PieceStatus&);
  Status (*free_batch)(void*, uint64_t batch);
};

// A NIC that the workers drive through the Transfer Engine's C++ functions, without the GIL.
class MooncakeNic : public Nic {
 public:
  // `request_tail` is the default value of the fields that follow RequestHead.
  MooncakeNic(WorkerPool& workers, std::shared_ptr<HostMemory> staging_memory, MooncakeApi api,
              std::vector<uint8_t> request_tail)
      : Nic(workers, std::move(staging_memory)),
        peers_(std::make_shared<Peers>(api)),
        request_tail_(std::move(request_tail)) {}

  int concurrent_tasks() const override { return 4; }

  std::shared_ptr<Pending> connect(const std::string& peer) override {
    return calls_.add(peer, [peers = peers_, peer] { return peers->open(peer); });
  }

  std::shared_ptr<Pending> submit(const std::string& peer, bool is_put,
                                  const std::vector<NicPiece>& pieces) override {
    const uint64_t handle = peers_->handle_of(peer);
    const size_t request_bytes = sizeof(MooncakeApi::RequestHead) + request_tail_.size();
    std::vector<uint8_t> requests(pieces.size() * request_bytes);
    uint8_t* next = requests.data();
    for (const NicPiece& piece : pieces) {
      const MooncakeApi::RequestHead head{is_put, piece.local, handle, piece.remote, piece.size};
      std::memcpy(next, &head, sizeof head);
      std::ranges::copy(request_tail_, next + sizeof head);
      next += request_bytes;
    }
    auto batch =
        std::make_shared<Batch>(peers_->api, calls_, peer, std::move(requests), pieces.size());
    batch->submit();
    return batch;
  }

  void close() override { calls_.close(); }

 private:
  // The Transfer Engine's handles for its peers. A blocking call may outlive the NIC, and shares
  // this.
  struct Peers {
    explicit Peers(MooncakeApi api) : api(api) {}

    // Fetches a peer's description, unless the Transfer Engine has it already.
    bool open(const std::string& peer) {
      const int64_t handle = api.open_segment(api.transfer_engine, peer);
      std::lock_guard lock(mutex);
      if (handle >= 0) handles[peer] = handle;
      return handle >= 0;
    }

    uint64_t handle_of(const std::string& peer) {
      std::lock_guard lock(mutex);
      return handles.at(peer);
    }

    const MooncakeApi api;
    std::mutex mutex;
    std::map<std::string, uint64_t> handles;
  };

  // A list of pieces that are submitted together. It runs until every one has ended, even after one
  // has failed. It is then tried once more, since the Transfer Engine may have another NIC or a new
  // connection by then.
  class Batch : public Pending, public std::enable_shared_from_this<Batch> {
   public:
    Batch(const MooncakeApi& api, BlockingCalls& calls, std::string peer,
          std::vector<uint8_t> requests, size_t piece_count)
        : api_(api),
          calls_(calls),
          peer_(std::move(peer)),
          requests_(std::move(requests)),
          piece_count_(piece_count) {}

    // Submitting can wait on the node: EFA makes its connections there.
    void submit() {
      next_ = 0;
      submission_ = calls_.add(peer_, [self = shared_from_this()] {
        const MooncakeApi& api = self->api_;
        self->id_ = api.allocate_batch(api.transfer_engine, self->piece_count_);
        const MooncakeApi::Status status =
            api.submit(api.transfer_engine, self->id_, self->requests_);
        self->has_failed_ = status.code != 0;
        return true;
      });
    }

    WorkState poll() override {
      if (outcome_ == WorkState::kRunning) outcome_ = poll_attempt();
      if (outcome_ != WorkState::kFailed || !may_retry_) return outcome_;
      may_retry_ = false;
      outcome_ = WorkState::kRunning;
      submit();
      return outcome_;
    }

    void withdraw() override {
      may_retry_ = false;
      submission_->withdraw();
    }

   private:
    WorkState poll_attempt() {
      using Piece = MooncakeApi::PieceStatus;
      const WorkState submitted = submission_->poll();
      if (submitted != WorkState::kDone) return submitted;
      for (; next_ < piece_count_; ++next_) {
        Piece piece{Piece::kFailed, 0};  // It stays so for a piece that was never taken on.
        api_.get_status(api_.transfer_engine, id_, next_, piece);
        if (piece.state != Piece::kCompleted && piece.state != Piece::kFailed)
          return WorkState::kRunning;
        if (piece.state == Piece::kFailed) has_failed_ = true;
      }
      api_.free_batch(api_.transfer_engine, id_);
      return has_failed_ ? WorkState::kFailed : WorkState::kDone;
    }

    const MooncakeApi api_;
    BlockingCalls& calls_;
    const std::string peer_;
    // The Transfer Engine points into these until the batch is freed.
    const std::vector<uint8_t> requests_;
    const size_t piece_count_;
    std::shared_ptr<Call> submission_;
    uint64_t id_ = 0;
    size_t next_ = 0;
    bool has_failed_ = false;
    bool may_retry_ = true;
    WorkState outcome_ = WorkState::kRunning;
  };

  BlockingCalls calls_;
  const std::shared_ptr<Peers> peers_;
  const std::vector<uint8_t> request_tail_;
};

}  // namespace kvpool
